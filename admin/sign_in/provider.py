"""The client of the OpenID Connect provider: the code flow with PKCE, through Authlib."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc.errors import ExpiredTokenError, JoseError
from pydantic import BaseModel, HttpUrl, ValidationError

from admin.people.models import Identity
from admin.sign_in.attempt import Attempt
from admin.sign_in.claims import identity_of, verify_id_token
from admin.sign_in.models import Failure, SignInError
from appliance.config.admin import OidcConfig

_DISCOVERY_SECONDS = 5
_EXCHANGE_SECONDS = 10


class _Metadata(BaseModel):
    """The fields that we use of the provider's discovery document."""

    issuer: str
    authorization_endpoint: HttpUrl
    token_endpoint: HttpUrl
    jwks_uri: HttpUrl
    userinfo_endpoint: HttpUrl | None = None
    scopes_supported: list[str] = []
    id_token_signing_alg_values_supported: list[str] = ["RS256"]
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class _Tokens(BaseModel):
    """The fields that we use of the token endpoint's answer."""

    id_token: str
    access_token: str


class Provider:
    """The provider of `--oidc-issuer`. Every failure is raised as a `SignInError`.

    Nothing is cached. So no browser is sent to a provider that is down, and a signing key counts
    from the moment that it is published to the moment that it is withdrawn.
    """

    def __init__(self, config: OidcConfig) -> None:
        self.config = config
        self._discovery: asyncio.Task[_Metadata] | None = None

    async def authorization_url(self, attempt: Attempt, redirect_uri: str) -> str:
        metadata = await self._discover()
        offered = ["groups"] if "groups" in metadata.scopes_supported else []
        scopes = self.config.scopes or ["email", "profile", *offered]
        async with self._client(metadata, redirect_uri) as client:
            url, _ = client.create_authorization_url(
                str(metadata.authorization_endpoint),
                state=attempt.state,
                code_verifier=attempt.code_verifier,
                nonce=attempt.nonce,
                scope=" ".join(dict.fromkeys(["openid", *scopes])),
            )
        return url

    async def identify(self, code: str, attempt: Attempt, redirect_uri: str) -> Identity:
        """Redeems a code, which the provider allows once, and returns whom it stands for."""
        metadata = await self._discover()
        async with (
            _step("redeeming the code", _EXCHANGE_SECONDS),
            self._client(metadata, redirect_uri) as client,
        ):
            answer = await client.fetch_token(
                str(metadata.token_endpoint),
                grant_type="authorization_code",
                code=code,
                code_verifier=attempt.code_verifier,
            )
            tokens = _Tokens.model_validate(answer)
            claims = verify_id_token(
                tokens.id_token,
                await self._get(metadata.jwks_uri),
                algorithms=metadata.id_token_signing_alg_values_supported,
                issuer=metadata.issuer,
                client_id=self.config.client_id,
                nonce=attempt.nonce,
                access_token=tokens.access_token,
            )
            is_complete = {self.config.groups_claim, "email"} <= claims.keys()
            if metadata.userinfo_endpoint and not is_complete:
                userinfo = await self._get(metadata.userinfo_endpoint, tokens.access_token)
                if userinfo.get("sub") != claims["sub"]:
                    raise ValueError("the userinfo is of another subject than the ID token")
                claims = userinfo | claims
            return identity_of(claims, self.config.groups_claim)

    async def _discover(self) -> _Metadata:
        """Fetches the metadata. Callers share a fetch, since anyone may begin a sign-in."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._fetch_metadata())
        return await asyncio.shield(self._discovery)

    async def _fetch_metadata(self) -> _Metadata:
        async with _step("discovery", _DISCOVERY_SECONDS):
            document = await self._get(f"{self.config.issuer}/.well-known/openid-configuration")
            metadata = _Metadata.model_validate(document)
            if metadata.issuer.rstrip("/") != self.config.issuer:
                raise ValueError(f"its issuer is {metadata.issuer}, and not --oidc-issuer")
            return metadata

    async def _get(self, url: HttpUrl | str, access_token: str | None = None) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {access_token}"} if access_token else {}
        async with httpx2.AsyncClient(verify=self._tls, timeout=None) as client:
            response = await client.get(str(url), headers=headers)
        document = response.raise_for_status().json()
        if not isinstance(document, dict):
            raise ValueError(f"{url} answered with no JSON object")
        return document

    def _client(self, metadata: _Metadata, redirect_uri: str) -> AsyncOAuth2Client:
        if not self.config.client_secret:
            method = "none"
        elif "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
            method = "client_secret_basic"
        else:
            method = "client_secret_post"
        return AsyncOAuth2Client(
            self.config.client_id,
            self.config.client_secret,
            token_endpoint_auth_method=method,
            redirect_uri=redirect_uri,
            code_challenge_method="S256",
            verify=self._tls,
            timeout=None,
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


@asynccontextmanager
async def _step(name: str, seconds: float) -> AsyncIterator[None]:
    """Gives calls to the provider one deadline, and turns their errors into a `SignInError`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise SignInError(Failure.PROVIDER_UNREACHABLE, f"{name} took over {seconds} s") from None
    except ValidationError as error:  # Its own text would show the values, which may be tokens.
        fault = error.errors()[0]
        cause = f"{name}: {fault['loc'][0]}: {fault['msg']}"
        raise SignInError(Failure.INVALID_RESPONSE, cause) from None
    except (
        httpx2.HTTPError,
        AuthlibBaseError,
        JoseError,
        ValueError,
        KeyError,
        TypeError,
    ) as error:
        cause = f"{name}: {type(error).__name__}: {error}"
        raise SignInError(_failure_of(error), cause) from None


def _failure_of(error: Exception) -> Failure:
    match error:
        case httpx2.TransportError():
            return Failure.PROVIDER_UNREACHABLE
        case httpx2.HTTPStatusError() if error.response.is_server_error:
            return Failure.PROVIDER_UNREACHABLE
        case ExpiredTokenError() | AuthlibBaseError(error="invalid_grant"):  # An old or used code.
            return Failure.EXPIRED
    return Failure.INVALID_RESPONSE
