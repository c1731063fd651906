"""What binds a provider's answer to the browser that asked for it."""

import hmac
import re
import secrets
import time
from dataclasses import dataclass
from typing import Self

from admin.sign_in.models import Failure, SignInError
from appliance.web.auth import is_same_secret

ATTEMPT_COOKIE = "appliance_sign_in"
ATTEMPT_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at signing in.

    Its state, nonce and PKCE verifier all derive from a secret in the browser's cookie. So no
    appliance stores anything, and any of a fleet can finish what another began.
    """

    cookie: str  # The time of its start, a dot, and the secret.

    @classmethod
    def begin(cls) -> Self:
        return cls(f"{int(time.time())}.{secrets.token_urlsafe(32)}")

    @classmethod
    def resume(cls, cookie: str, state: str) -> Self:
        """The attempt of a browser that has come back. Raises unless the state is its own."""
        match = re.fullmatch(r"(\d{1,12})\.[\w-]{43}", cookie, re.ASCII)
        if not match or time.time() > int(match[1]) + ATTEMPT_SECONDS:
            raise SignInError(Failure.EXPIRED, "this browser has no sign-in under way")
        attempt = cls(cookie)
        if not is_same_secret(state, attempt.state):
            raise SignInError(Failure.INVALID_RESPONSE, "the state is not this browser's")
        return attempt

    @property
    def state(self) -> str:
        return self._derive(b"state")

    @property
    def nonce(self) -> str:
        return self._derive(b"nonce")

    @property
    def code_verifier(self) -> str:
        return self._derive(b"code_verifier")

    def _derive(self, purpose: bytes) -> str:
        return hmac.new(self.cookie.encode(), purpose, "sha256").hexdigest()
