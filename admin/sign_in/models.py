"""The API models of sign-in, and its failures."""

from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel

from admin.fields import Input, Text
from appliance.access.keys import Key, Scope
from appliance.web.auth import csrf_token


class Failure(StrEnum):
    """The codes by which the console learns why a sign-in failed."""

    PROVIDER_UNREACHABLE = "provider_unreachable"
    INVALID_RESPONSE = "invalid_response"
    EXPIRED = "expired"
    NO_GROUP = "no_group"
    DENIED = "denied"


class SignInError(Exception):
    """A failed sign-in. The browser gets only the code; the cause is for the logs."""

    def __init__(
        self, code: Failure, cause: str, *, actor: str = "unknown", actor_name: str = ""
    ) -> None:
        super().__init__(cause)
        self.code = code
        self.actor = actor
        self.actor_name = actor_name


class ProviderOut(BaseModel):
    """Whether people can sign in through a provider."""

    enabled: bool
    has_session: bool  # The call came with the cookie of a session that has not ended.


class TenantSwitch(Input):
    """The tenant to go on in. Null takes an admin back to their private one."""

    tenant: Text | None


class Person(BaseModel):
    """The person who has signed in."""

    id: str
    name: str


class Membership(BaseModel):
    """A person's role in a tenant."""

    tenant: str
    role: Literal["lead", "member"]


class Caller(BaseModel):
    """The key or the session that a request was made with. The last fields are null for a key."""

    id: str
    name: str
    tenant: str
    scopes: list[Scope]
    currency: str  # The label of prices and costs.
    person: Person | None = None
    csrf_token: str | None = None
    memberships: list[Membership] | None = None

    @classmethod
    def of(cls, key: Key, session_secret: str, currency: str) -> Self:
        caller = cls(
            id=key.id,
            name=key.name,
            tenant=key.tenant,
            scopes=sorted(key.scopes),
            currency=currency,
        )
        if key.is_session and key.owner:
            caller.person = Person(id=key.owner, name=key.owner_name)
            caller.csrf_token = csrf_token(session_secret)
            caller.memberships = [
                Membership.model_validate({"tenant": tenant, "role": role})
                for tenant, role in sorted(key.memberships.items())
            ]
        return caller
