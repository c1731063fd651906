"""The console's address as a browser sees it, and the cookies that are set for that address."""

import math
import time
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import Depends, Request, Response

from admin.context import Admin
from admin.sign_in.attempt import ATTEMPT_COOKIE, ATTEMPT_SECONDS, Attempt
from admin.sign_in.sessions import SessionSecret
from appliance.web.auth import SESSION_COOKIE


class ConsoleSite:
    """The console's URL, and the writer of its cookies."""

    def __init__(self, url: str) -> None:
        self.redirect_uri = f"{url}/auth/callback"
        self._parts = urlsplit(url)

    def set_attempt(self, response: Response, attempt: Attempt) -> None:
        # A strict cookie would not come back with the provider's redirect.
        self._set(response, ATTEMPT_COOKIE, attempt.cookie, ATTEMPT_SECONDS, "lax")

    def clear_attempt(self, response: Response) -> None:
        self._set(response, ATTEMPT_COOKIE, "", 0, "lax")

    def set_session(self, response: Response, secret: SessionSecret) -> None:
        seconds = math.ceil(secret.expires_at - time.time())
        self._set(response, SESSION_COOKIE, secret.value, seconds, "strict")

    def clear_session(self, response: Response) -> None:
        self._set(response, SESSION_COOKIE, "", 0, "strict")

    def _set(
        self,
        response: Response,
        name: str,
        value: str,
        seconds: int,
        same_site: Literal["lax", "strict"],
    ) -> None:
        response.headers["Cache-Control"] = "no-store"
        response.set_cookie(
            name,
            value,
            max_age=seconds,
            path=f"{self._parts.path}/",
            secure=self._parts.scheme == "https",
            httponly=True,
            samesite=same_site,
        )


async def _site(request: Request, admin: Admin) -> ConsoleSite:
    # A forged header harms only its sender: a provider returns to none but registered URIs.
    is_https = request.headers.get("x-forwarded-proto", "").startswith("https")
    requested = f"{'https' if is_https else 'http'}://{request.url.netloc}"
    return ConsoleSite(admin.config.console_url or requested)


Site = Annotated[ConsoleSite, Depends(_site)]
