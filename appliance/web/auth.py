"""Authentication: finds a caller's key, checks its scopes, and audits the calls that fail."""

import hmac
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
PROXIED = "appliance.proxied"
_KEY_ID_HEADER = "x-relayed-key-id"
_TRUSTED_HEADER = "x-relayed-trusted"  # Beside it, if that anonymous caller may do anything.
SESSION_COOKIE = "appliance_session"
_CSRF_HEADER = "x-csrf-token"
_SESSION_HEADER = "x-relayed-session"  # The key file's token, a space, and a session's secret.
_ALWAYS_AUDITED = (401, 403, 429)
_HOW_TO_SEND = "send one as `Authorization: Bearer KEY`"
# The key of a caller whom --open-inference lets in.
_GUEST = replace(ANONYMOUS, scopes=frozenset([Scope.INFERENCE]))


class Authenticator:
    """The key check of one port."""

    def __init__(
        self,
        port: str,
        keys: KeyRing,
        journal: Journal,
        max_body_bytes: int,
        trusted_networks: Sequence[str] = (),
        no_auth: bool = False,
        is_inference_open: bool = False,
        accepts_cookie: bool = False,
    ) -> None:
        self.max_body_bytes = max_body_bytes
        self.port = port
        self._keys = keys
        self._journal = journal
        self._no_auth = no_auth
        self._is_inference_open = is_inference_open
        self._accepts_cookie = accepts_cookie
        self._trusted = [ipaddress.ip_network(network) for network in trusted_networks]

    def admit(self, request: Request, scopes: Sequence[Scope]) -> None:
        """Sets the request's caller. Raises 401 or 403 unless its key has one of the scopes."""
        key = self._identify(request)
        request.state.caller = key
        if key.is_session and self._accepts_cookie:
            _check_csrf_token(request)
        if not any(map(key.allows, scopes)):
            require(key, scopes[0])

    def audit_entry(self, request: Request, target: str = "", detail: str = "") -> Audit:
        """The audit record of this call, should it succeed."""
        key: Key | None = getattr(request.state, "caller", None)
        key = key or getattr(request.state, "expired_key", None)
        actor, actor_name = _actor(key) if key else ("unknown", "")
        return Audit(
            actor=actor,
            actor_name=actor_name,
            tenant=key.tenant if key and not key.allows(Scope.ADMIN) else "",
            action=request.state.action,
            port="data" if PROXIED in request.scope else self.port,
            target=target,
            detail=detail,
            time=time.time(),
        )

    def audit_failure(self, request: Request, error: ApiError) -> None:
        """Audits a failed change, and any call that a key check or a limit has refused."""
        if error.is_audited or not hasattr(request.state, "action"):
            return
        if error.status in _ALWAYS_AUDITED or request.state.is_change:
            target = " ".join(map(str, request.path_params.values()))[:128]
            entry = self.audit_entry(request, target, f"{error.status}: {error.message[:300]}")
            self._journal.write_coalesced(entry, "refused" if error.status < 500 else "failed")

    def _identify(self, request: Request) -> Key:
        if not self._keys.is_loaded:
            raise unavailable("the server is starting")
        if PROXIED in request.scope:
            return self._proxied_key(request)
        secrets = _offered_secrets(request.headers)
        for secret in secrets:
            if key := self._keys.find(secret, time.time()):
                return key
        if not secrets and (session_secret := self._session_secret(request)):
            return self._session(session_secret)
        # Even from a trusted peer a bad key fails, or revoking one would raise its rights.
        if self._no_auth or (not secrets and self._is_trusted(request)):
            return ANONYMOUS
        # OpenAI's clients always send a key, if only a placeholder. But the owner of an expired
        # key must not go on, unaware, among the guests, who share their files.
        known = next(filter(None, map(self._keys.find_unrevoked, secrets)), None)
        if self._is_inference_open and not known:
            return _GUEST
        if known and known.owner and not known.is_session:
            request.state.expired_key = known
            raise unauthorized(
                "the API key has expired or lapsed: a sign-in to the console renews a lapsed one"
            )
        reason = "the API key is wrong, expired or revoked" if secrets else "an API key is needed"
        raise unauthorized(f"{reason}: {_HOW_TO_SEND}")

    def _session_secret(self, request: Request) -> str | None:
        """The secret in the admin port's cookie, or the one that admin relays to the data port."""
        if self._accepts_cookie:
            return request.cookies.get(SESSION_COOKIE)
        token, _, secret = request.headers.get(_SESSION_HEADER, "").partition(" ")
        return secret if secret and is_same_secret(token, self._keys.file_token) else None

    def _session(self, secret: str) -> Key:
        key = self._keys.find(secret, time.time(), is_session=True)
        if key is None:
            raise unauthorized("the session has ended: sign in again")
        return key

    def _proxied_key(self, request: Request) -> Key:
        """The key that another of our processes has checked, if that key is still valid."""
        key = self._keys.current(request.scope[PROXIED])
        if key is ANONYMOUS and _TRUSTED_HEADER not in request.headers:
            return _GUEST
        if key is None or (key.expires_at and key.expires_at <= time.time()):
            raise unauthorized("the API key has expired, or was revoked")
        return key

    def _is_trusted(self, request: Request) -> bool:
        """Whether the socket's address is in a trusted network. No forwarding header counts."""
        if not self._trusted or not request.client:
            return False
        address = ipaddress.ip_address(request.client.host)
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._trusted)


def _offered_secrets(headers: Headers) -> list[str]:
    """The API keys in a request's `Authorization` and `X-API-Key` headers."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    secrets = [bearer.strip()] if scheme.lower() == "bearer" else []
    return secrets + headers.getlist("x-api-key")[:1]


def _actor(key: Key) -> tuple[str, str]:
    """The id and the name by which the audit log knows a caller."""
    if key.owner is None:
        return key.id, key.name
    if key.is_session:
        return key.owner, key.owner_name
    return key.id, f"{key.name} ({key.owner_name})"


def is_same_secret(offered: str, expected: str) -> bool:
    """Compares in a time that reveals nothing of the secret."""
    return hmac.compare_digest(offered.encode(), expected.encode())


def csrf_token(session_secret: str) -> str:
    """The token that a session's changes must carry. The secret cannot be worked out from it."""
    return hmac.new(session_secret.encode(), b"csrf", "sha256").hexdigest()


def _check_csrf_token(request: Request) -> None:
    if request.method in ("GET", "HEAD"):
        return
    expected = csrf_token(request.cookies.get(SESSION_COOKIE, ""))
    if not is_same_secret(request.headers.get(_CSRF_HEADER, ""), expected):
        message = "X-CSRF-Token is missing or wrong: send the `csrf_token` of /admin/v1/me"
        raise ApiError(403, message, code="invalid_csrf_token")


def session_headers(request: Request, keys: KeyRing) -> dict[str, str]:
    """The headers with which admin calls the data port for a request's session."""
    return {_SESSION_HEADER: f"{keys.file_token} {request.cookies[SESSION_COOKIE]}"}


def require(key: Key, scope: Scope) -> None:
    """Raises 403 if the key lacks the scope, or 401 if its caller is a guest."""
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
    """Wraps an application so that it believes the key id in a call's header.

    Use it only on a private socket, where our other process has checked the key.
    """

    async def mark_proxied(scope: AsgiScope, receive: Receive, send: Send) -> None:
        scope[PROXIED] = Headers(scope=scope).get(_KEY_ID_HEADER, "")
        await app(scope, receive, send)

    return mark_proxied
