"""The models that a caller may use, which are those that the data port's /v1/models lists."""

from pydantic import BaseModel

from admin.context import Services
from appliance.access.keys import Key
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelKind


class UsableModel(BaseModel):
    """A name that a request may give as its `model`."""

    name: str
    kind: ModelKind | None  # None until the model's files have been read.
    is_default: bool  # The default model serves it.


def usable_models(admin: Services, caller: Key) -> list[UsableModel]:
    """The base models, then the aliases, and then the adapters, newest first."""
    contents = admin.catalog.contents
    _, _, *served_names = admin.config.imports.base_names  # After `default` and the model's path.
    adapters = {
        name: listing.base
        for name, listing in reversed(contents.listings.items())
        if not listing.unavailable_reason
    }
    bases = {name: name for name in (DEFAULT_MODEL, *contents.models)} | adapters
    targets = dict.fromkeys(served_names, DEFAULT_MODEL) | {name: name for name in contents.models}
    targets |= {name: alias.model for name, alias in contents.aliases.items()}
    targets |= {name: name for name in adapters}
    needs_prices = any(account.spend_limit is not None for account in caller.accounts)
    usable = []
    for name, target in targets.items():
        base = bases.get(target)
        if base is None or (needs_prices and base not in contents.prices):
            continue
        names = name, target, *(served_names if target == DEFAULT_MODEL else ())
        if all(account.allows_any(*names) for account in caller.accounts):
            status = admin.deployments.status_of(admin.deployments.id_of(base))
            kind = status.kind if status else None
            usable.append(UsableModel(name=name, kind=kind, is_default=base == DEFAULT_MODEL))
    return usable
