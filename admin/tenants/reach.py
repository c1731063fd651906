"""How far a caller's view goes: over all tenants, over one as its lead, or over their own keys."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from appliance.access.keys import Key, Scope
from appliance.web.errors import ApiError
from appliance.web.routing import caller_of


@dataclass(frozen=True, slots=True)
class Reach:
    """The part of the appliance that a caller may see or manage."""

    tenant: str | None = None  # None is all of them.
    owner: str | None = None  # The person, if only their own keys are in reach.

    @classmethod
    def of(cls, caller: Key, unlimited_by: Scope) -> "Reach":
        if caller.allows(unlimited_by):
            return cls()
        return cls(caller.tenant, None if caller.allows(Scope.TENANT) else caller.owner or "")

    def confine(self, tenant: str | None) -> str | None:
        """The tenant that a call is about. Naming another is refused alike whether it exists."""
        if self.tenant is None:
            return tenant
        if tenant not in (None, self.tenant):
            raise forbidden("tenant", f"only {self.tenant!r} is yours")
        return self.tenant


def forbidden(param: str, message: str) -> ApiError:
    return ApiError(403, f"{param}: {message}", param, "insufficient_scope")


async def _to_manage(request: Request) -> Reach:
    return Reach.of(caller_of(request), Scope.ADMIN)


async def _to_report(request: Request) -> Reach:
    return Reach.of(caller_of(request), Scope.METRICS)


ManagingReach = Annotated[Reach, Depends(_to_manage)]
ReportingReach = Annotated[Reach, Depends(_to_report)]
