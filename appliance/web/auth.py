"""Decides who a caller is, and records what it is refused."""

import ipaddress
import time
from collections.abc import Sequence

from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as AsgiScope

from appliance.access.journal import Audit, Journal
from appliance.access.keys import ANONYMOUS, Key, KeyRing, Scope
from appliance.web.errors import ApiError, unauthorized, unavailable

# Only a private Unix socket puts this in the ASGI scope: the key that another process has checked.
PROXIED = "appliance.relayed"
_KEY_ID_HEADER = "x-relayed-key-id"
_TRUSTED_HEADER = "x-relayed-trusted"  # Beside it, if that anonymous caller may do anything.
_ALWAYS_AUDITED = (401, 403, 429)
_HOW_TO_SEND = "send one as `Authorization: Bearer KEY`"
# Whoever --open-inference lets in.
_GUEST = replace(ANONYMOUS, scopes=frozenset([Scope.INFERENCE]))


class Authenticator:
    def __init__(
        self,
        port: str,
        keys: KeyRing,
        journal: Journal,
        max_body_bytes: int,
        trusted_networks: Sequence[str] = (),
        is_open: bool = False,
        is_inference_open: bool = False,
    ) -> None:
        self.max_body_bytes = max_body_bytes
        self.port = port
        self._keys = keys
        self._journal = journal
        self._is_open = is_open
        self._is_inference_open = is_inference_open
        self._trusted = [ipaddress.ip_network(network) for network in trusted_networks]

    def admit(self, request: Request, scopes: Sequence[Scope]) -> None:
        key = request.state.caller = self._identify(request)
        if not any(map(key.allows, scopes)):
            require(key, scopes[0])

    def entry(self, request: Request, target: str = "", detail: str = "") -> Audit:
        """The audit record of this call, should it succeed."""
        key: Key | None = getattr(request.state, "caller", None)
        return Audit(
            actor=key.id if key else "unknown",
            actor_name=key.name if key else "",
            action=request.state.action,
            port="data" if PROXIED in request.scope else self.port,
            target=target,
            detail=detail,
            time=time.time(),
        )

    def refused(self, request: Request, error: ApiError) -> None:
        if error.is_audited or not hasattr(request.state, "action"):
            return
        if error.status in _ALWAYS_AUDITED or request.state.changes:
            target = " ".join(map(str, request.path_params.values()))[:128]
            entry = self.entry(request, target, f"{error.status}: {error.message[:300]}")
            self._journal.write_coalesced(entry, "refused" if error.status < 500 else "failed")

    def _identify(self, request: Request) -> Key:
        if not self._keys.is_loaded:
            raise unavailable("the server is starting")
        if PROXIED in request.scope:
            key = self._keys.current(request.scope[PROXIED])
            if key is ANONYMOUS and _TRUSTED_HEADER not in request.headers:
                return _GUEST
            if key and not (key.expires_at and key.expires_at <= time.time()):
                return key
            raise unauthorized("the API key has expired, or was revoked")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [bearer.strip()] if scheme.lower() == "bearer" else []
        offered += request.headers.getlist("x-api-key")[:1]
        for secret in offered:
            if key := self._keys.find(secret, time.time()):
                return key
        # Even from a trusted peer a bad key fails, or revoking one would raise its rights.
        if self._is_open or (not offered and self._is_trusted(request)):
            return ANONYMOUS
        # OpenAI's clients always send a key, if only a placeholder. But the owner of an expired
        # key must not go on, unaware, among the guests, who share their files.
        if self._is_inference_open and not any(map(self._keys.knows, offered)):
            return _GUEST
        fault = "the API key is wrong, expired or revoked" if offered else "an API key is needed"
        raise unauthorized(f"{fault}: {_HOW_TO_SEND}")

    def _is_trusted(self, request: Request) -> bool:
        """By the socket's address. The server is told to believe no forwarding header."""
        if not self._trusted or not request.client:
            return False
        address = ipaddress.ip_address(request.client.host)
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._trusted)


def require(key: Key, scope: Scope) -> None:
    if key.allows(scope):
        return
    if key is _GUEST:
        raise unauthorized(f"this call needs a valid key with the scope `{scope}`: {_HOW_TO_SEND}")
    raise ApiError(403, f"this key lacks the scope `{scope}`", code="insufficient_scope")


def proxy_headers(caller: Key) -> dict[str, str]:
    """The headers that name a checked caller to another of our processes."""
    headers = {_KEY_ID_HEADER: caller.id}
    if caller is ANONYMOUS:
        headers[_TRUSTED_HEADER] = "1"
    return headers


def for_proxied_calls(app: ASGIApp) -> ASGIApp:
    """For a private socket alone, where our other process names the key that it has checked."""

    async def relayed(scope: AsgiScope, receive: Receive, send: Send) -> None:
        scope[PROXIED] = Headers(scope=scope).get(_KEY_ID_HEADER, "")
        await app(scope, receive, send)

    return relayed
