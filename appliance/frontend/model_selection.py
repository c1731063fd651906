"""Which model a request names: a base model or one of its adapters, perhaps by an alias."""

from typing import NamedTuple

from appliance.access.amounts import NO_PRICES, Prices
from appliance.access.catalog import Alias, Catalog, Contents, Listing
from appliance.access.keys import Key
from appliance.config.frontend import RequestConfig
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.errors import ApiError, conflict

_MAX_SUGGESTIONS = 5


class SelectedModel(NamedTuple):
    """A base model or one of its LoRA adapters."""

    name: str  # What keys allow, and usage is counted under.
    adapter: str = ""  # Its digest.
    prices: Prices = NO_PRICES


class _Target(NamedTuple):
    """What a name stands for."""

    base: str  # `DEFAULT_MODEL`, or an added model's name.
    adapter: str | None = None


class ModelSelector:
    """Resolves a request's `model` and `lora_path`, and checks that its key may use them.

    It selects within one base model, whose tokenizer and engine the request has been given.
    """

    def __init__(
        self,
        default: RequestConfig,
        catalog: Catalog,
        base: str = DEFAULT_MODEL,
        contents: Contents | None = None,
    ) -> None:
        """With `contents`, it does not see later changes, such as the move of an alias."""
        self.base = base
        self._default = default
        self._served_names = (default.served_name, *default.aliases)
        self._default_names = (*self._served_names, default.model_path, DEFAULT_MODEL, "")
        self._catalog = catalog
        self._contents = contents

    @property
    def contents(self) -> Contents:
        return self._contents or self._catalog.read()

    def names_default(self, model: str) -> bool:
        return model in self._default_names

    def for_model(self, model: str) -> "ModelSelector":
        """The selector of the base model that a name belongs to now, or else of the default."""
        contents = self._catalog.read()
        target = self._find(model, contents)
        base = target.base if target else DEFAULT_MODEL
        return ModelSelector(self._default, self._catalog, base, contents)

    def served_names(self, caller: Key) -> tuple[str, ...]:
        """The default model's name and aliases, if the caller's key allows any one of them."""
        return self._served_names if self._is_listed(caller, DEFAULT_MODEL) else ()

    def added_models(self, caller: Key) -> list[str]:
        return [name for name in self.contents.models if self._is_listed(caller, name)]

    def adapters(self, caller: Key) -> dict[str, Listing]:
        """The adapters that are served and that the caller may use, by name."""
        return {
            name: listing
            for name, listing in self.contents.listings.items()
            if not listing.unavailable_reason and self._is_listed(caller, name)
        }

    def aliases(self, caller: Key) -> dict[str, Alias]:
        """The stored aliases of models that are served, which the caller may use."""
        contents = self.contents
        served = {name for name, each in contents.listings.items() if not each.unavailable_reason}
        served |= {DEFAULT_MODEL, *contents.models}
        return {
            name: alias
            for name, alias in contents.aliases.items()
            if name not in self._default_names
            and alias.model in served
            and self._is_listed(caller, alias.model, name)
        }

    def adapter_sources(self) -> dict[str, str]:
        listings = self.contents.listings.items()
        return {name: listing.source for name, listing in listings if listing.base == self.base}

    def check_any(self, caller: Key, model: str) -> None:
        """Raises 403 unless the key allows this name, the base model, or one of its adapters."""
        is_allowed = self._may_use(caller, self.base, model)
        if not (is_allowed or self._may_use(caller, self.base, model, *self.adapter_sources())):
            raise _not_allowed(self._name_of(self.base))
        if not self._may_pay(caller, self.base):
            raise _not_priced(self._name_of(self.base))

    def choose(self, caller: Key, model: str = "", lora_path: str | None = None) -> SelectedModel:
        """The model that a request names. An adapter in `model` beats `lora_path`, as in SGLang."""
        contents = self.contents
        target = self._find(model, contents)
        if target is None or target.base != self.base:
            raise self._not_found(caller, model)
        is_alias = model not in self._default_names and model in contents.aliases
        field, adapter = "model", target.adapter
        if lora_path and not adapter:
            field, adapter = "lora_path", lora_path
            is_alias = False  # A key that allows it does not thereby allow every adapter.
        selected = SelectedModel(self._name_of(self.base))
        if adapter:
            selected = self._adapter(field, adapter, contents)
        aliases = [model] if is_alias else []
        if not self._may_use(caller, adapter or self.base, *aliases):
            raise _not_allowed(selected.name)
        if prices := contents.prices.get(self.base):
            return selected._replace(prices=prices)
        if _has_spend_limit(caller):
            raise _not_priced(selected.name)
        return selected

    def check_known(self, caller: Key, model: str) -> None:
        """For routes that take any name for the default model, as long as that is the only one."""
        if not self.names_default(model):
            contents = self.contents
            if contents.has_several and self._find(model, contents) is None:
                raise self._not_found(caller, model)

    def _not_found(self, caller: Key, model: str) -> ApiError:
        names = [*self.served_names(caller)[:1], *self.added_models(caller)]
        hint = "".join(f"{name!r}, " for name in names[:_MAX_SUGGESTIONS])
        message = f"model {model!r} is not served here: use {hint}or an adapter"
        return ApiError(404, message, "model", "model_not_found")

    def _name_of(self, base: str) -> str:
        return self._default.served_name if base == DEFAULT_MODEL else base

    def _may_use(self, caller: Key, model: str, *aliases: str) -> bool:
        """Whether the key and its tenant each allow a model or an adapter, by any of its names."""
        names = (model, *self._served_names) if model == DEFAULT_MODEL else (model,)
        return all(account.allows_any(*names, *aliases) for account in caller.accounts)

    def _may_pay(self, caller: Key, model: str) -> bool:
        if not _has_spend_limit(caller):
            return True
        contents = self.contents
        listing = contents.listings.get(model)
        return (listing.base if listing else model) in contents.prices

    def _is_listed(self, caller: Key, model: str, *aliases: str) -> bool:
        return self._may_use(caller, model, *aliases) and self._may_pay(caller, model)

    def _find(self, model: str, contents: Contents) -> _Target | None:
        if model in self._default_names:
            return _Target(DEFAULT_MODEL)
        name = alias.model if (alias := contents.aliases.get(model)) else model
        if name == DEFAULT_MODEL or name in contents.models:
            return _Target(name)
        if listing := contents.listings.get(name):
            return _Target(listing.base, name)
        # It may be BASE:ADAPTER, and a base's name may hold a colon itself.
        for base in *self._default_names, *contents.models:
            adapter = name.removeprefix(f"{base}:")
            listing = contents.listings.get(adapter)
            if listing and listing.base == (base if base in contents.models else DEFAULT_MODEL):
                return _Target(listing.base, adapter)
        return None

    def _adapter(self, field: str, name: str, contents: Contents) -> SelectedModel:
        listing = contents.listings.get(name)
        if listing is None or listing.base != self.base:
            message = f"lora_path: this model has no adapter named {name!r}; /v1/models lists them"
            raise ApiError(400, message, field, "model_not_found")
        if listing.unavailable_reason:
            raise conflict(
                f"the adapter {name!r} is not served: {listing.unavailable_reason}", field
            )
        return SelectedModel(name, listing.digest)


def _has_spend_limit(caller: Key) -> bool:
    return caller.tenant_account is not None and caller.tenant_account.spend_limit is not None


def _not_priced(name: str) -> ApiError:
    message = f"this key's tenant has a spend limit, and {name!r} has no prices: an admin sets them"
    return ApiError(403, message, "model", "model_not_priced")


def _not_allowed(name: str) -> ApiError:
    return ApiError(403, f"this key may not use the model {name!r}", "model", "model_not_allowed")
