"""Which model a request names: the base model or an adapter, perhaps by an alias."""

from typing import NamedTuple

from appliance.access.adapters import BASE_MODEL, AdapterCatalog, Alias, Contents, Listing
from appliance.access.keys import Key
from appliance.config.frontend import RequestConfig
from appliance.web.errors import ApiError, conflict


class SelectedModel(NamedTuple):
    """The base model or one of its LoRA adapters."""

    name: str  # What keys allow, and usage is counted under.
    adapter: str = ""  # Its digest.


class ModelSelector:
    """Resolves a request's `model` and `lora_path`, and checks that its key may use them."""

    def __init__(self, config: RequestConfig, catalog: AdapterCatalog) -> None:
        self.base = SelectedModel(config.served_name)
        self._served_names = (config.served_name, *config.aliases)
        self._base_names = (*self._served_names, config.model_path, BASE_MODEL, "")
        self._catalog = catalog

    def served_names(self, caller: Key) -> tuple[str, ...]:
        """The base model's name and aliases, if the caller's key allows any one of them."""
        is_allowed = any(_may_use(caller, name) for name in self._served_names)
        return self._served_names if is_allowed else ()

    def adapters(self, caller: Key) -> dict[str, Listing]:
        """The adapters that are served and that the caller may use, by name."""
        return {
            name: listing
            for name, listing in self._catalog.read().listings.items()
            if not listing.unavailable_reason and _may_use(caller, name)
        }

    def aliases(self, caller: Key) -> dict[str, Alias]:
        """The stored aliases of models that are served, which the caller may use."""
        contents = self._catalog.read()
        served = {name for name, each in contents.listings.items() if not each.unavailable_reason}
        return {
            name: alias
            for name, alias in contents.aliases.items()
            if name not in self._base_names
            and (alias.model == BASE_MODEL or alias.model in served)
            and (_may_use(caller, name) or self._may_use_model(caller, alias.model))
        }

    def adapter_sources(self) -> dict[str, str]:
        return {name: listing.source for name, listing in self._catalog.read().listings.items()}

    def choose(self, caller: Key, model: str = "", lora_path: str | None = None) -> SelectedModel:
        """The model that a request names. An adapter in `model` beats `lora_path`, as in SGLang."""
        is_base = model in self._base_names
        contents = Contents() if is_base and not lora_path else self._catalog.read()
        alias = None if is_base else contents.aliases.get(model)
        target = alias.model if alias else model
        if not is_base and target != BASE_MODEL:
            selected = self._adapter("model", target, contents)
        elif lora_path:
            selected = self._adapter("lora_path", lora_path, contents)
            alias = None  # A key that allows it does not thereby allow every adapter.
        else:
            selected = self.base
        name = BASE_MODEL if selected is self.base else selected.name
        if not (self._may_use_model(caller, name) or (alias and _may_use(caller, model))):
            message = f"this key may not use the model {selected.name!r}"
            raise ApiError(403, message, "model", "model_not_allowed")
        return selected

    def _may_use_model(self, caller: Key, name: str) -> bool:
        return bool(self.served_names(caller)) if name == BASE_MODEL else _may_use(caller, name)

    def _adapter(self, field: str, given: str, contents: Contents) -> SelectedModel:
        names = [given]
        if field == "model":  # It may be BASE:ADAPTER, and a base's name may hold a colon itself.
            names += [given.removeprefix(f"{base}:") for base in self._base_names]
        for name in names:
            if listing := contents.listings.get(name):
                if listing.unavailable_reason:
                    message = f"the adapter {name!r} is not served: {listing.unavailable_reason}"
                    raise conflict(message, field)
                return SelectedModel(name, listing.digest)
        if field == "lora_path":
            message = f"lora_path: no adapter is named {given!r}; /v1/models lists them"
            raise ApiError(400, message, field, "model_not_found")
        message = f"model {given!r} is not served here: use {self.base.name!r}, or an adapter"
        raise ApiError(404, message, field, "model_not_found")


def _may_use(caller: Key, name: str) -> bool:
    return caller.models is None or name in caller.models
