"""Which model a request names: the base model, or an adapter."""

from typing import NamedTuple

from appliance.access.adapters import AdapterCatalog, Listing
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
        self._base_names = (*self._served_names, config.model_path, "default", "")
        self._catalog = catalog

    def served_names(self, caller: Key) -> tuple[str, ...]:
        """The base model's name and aliases, if the caller's key allows any one of them."""
        is_allowed = any(_may_use(caller, name) for name in self._served_names)
        return self._served_names if is_allowed else ()

    def adapters(self, caller: Key) -> dict[str, Listing]:
        """The adapters that are served and that the caller may use, by name."""
        return {
            name: listing
            for name, listing in self._catalog.listings.items()
            if not listing.unavailable_reason and _may_use(caller, name)
        }

    def adapter_sources(self) -> dict[str, str]:
        return {name: listing.source for name, listing in self._catalog.listings.items()}

    def choose(self, caller: Key, model: str = "", lora_path: str | None = None) -> SelectedModel:
        """The model that a request names. An adapter in `model` beats `lora_path`, as in SGLang."""
        if model not in self._base_names:
            selected = self._adapter("model", model)
        else:
            selected = self._adapter("lora_path", lora_path) if lora_path else self.base
        is_base = selected is self.base
        if not (self.served_names(caller) if is_base else _may_use(caller, selected.name)):
            message = f"this key may not use the model {selected.name!r}"
            raise ApiError(403, message, "model", "model_not_allowed")
        return selected

    def _adapter(self, field: str, given: str) -> SelectedModel:
        names = [given]
        if field == "model":  # It may be BASE:ADAPTER, and a base's name may hold a colon itself.
            names += [given.removeprefix(f"{base}:") for base in self._base_names]
        listings = self._catalog.listings
        for name in names:
            if listing := listings.get(name):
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
