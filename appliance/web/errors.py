"""The errors that callers see."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

TOO_LONG = "context_length_exceeded"  # The code of an error.
_TYPES = MappingProxyType(
    {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
)


class ApiError(Exception):
    """An error for the caller: an HTTP status, a message, and the field at fault (`param`)."""

    is_audited = False  # Set if admin has recorded it already.

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.headers = headers
        self.extra: dict[str, Any] = {}

    def as_sglang_result(self, **extra: Any) -> Self:
        """Reshapes the error for SGLang's control routes, where a caller's error is a 400."""
        if self.status in (404, 409, 504):
            self.status = 400
        self.extra = {"success": False, **extra}
        return self

    def body(self) -> dict[str, Any]:
        """The error's JSON, in OpenAI's shape."""
        default_type = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": self.message,
            "type": _TYPES.get(self.status, default_type),
            "param": self.param,
            "code": self.code or self.status,
        }
        return {"error": error}

    def body_with_sglang_keys(self) -> dict[str, Any]:
        """OpenAI's shape plus SGLang's flat keys, so that both kinds of client find the message."""
        body = self.body()
        return {"object": "error", **body["error"], "code": self.status, **body, **self.extra}


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, f"{param}: {message}", param)


def unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def not_found(kind: str, name: str) -> ApiError:
    return ApiError(404, f"there is no {kind} {name[:80]!r}", code="not_found")


def conflict(message: str, param: str | None = None) -> ApiError:
    return ApiError(409, message, param, "conflict")


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, headers={"Retry-After": "1"})


def too_long(
    param: str, message: str, *, limit: int | None = None, num_tokens: int | None = None
) -> ApiError:
    """A request that does not fit. Agents compact their history if they find these phrases in it.

    `num_tokens` is the length of a prompt that is itself past the limit, where that was counted.
    """
    maximum = f"{limit} tokens" if limit else "less"
    phrases = [f"this model's maximum context length is {maximum}"]
    if num_tokens:
        phrases.insert(0, f"prompt is too long: {num_tokens} tokens > {limit} maximum")
    elif not limit:
        phrases.insert(0, "prompt is too long")
    return ApiError(400, f"{message} ({'; '.join(phrases)})", param, TOO_LONG)
