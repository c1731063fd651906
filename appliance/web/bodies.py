"""Reads a request's JSON body, within a size and a deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from appliance.web.errors import ApiError

MAX_FIELDS = 256  # Of an object. Each unknown one could cost an error of its own.
LARGE_BODY_BYTES = 256 << 10
_BODY_SECONDS = 120


class ParsedRequest(Request):
    """A request whose body has been read and parsed."""

    def __init__(self, request: Request, raw: bytes, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._raw = raw
        self._parsed = parsed

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


async def read_request(request: Request, max_bytes: int) -> ParsedRequest:
    """The request with its JSON body read and parsed. A large body is parsed in a thread."""
    raw = await read_body(request, max_bytes)
    is_large = len(raw) > LARGE_BODY_BYTES
    parsed = await asyncio.to_thread(parse_body, raw) if is_large else parse_body(raw)
    return ParsedRequest(request, raw, parsed)


async def read_body(
    request: Request, max_bytes: int, wait_if_large: Callable[[], Awaitable[object]] | None = None
) -> bytes:
    """The bytes of a JSON body, without a byte order mark.

    Once the body proves to be large, reading and its deadline pause for `wait_if_large`.
    """
    too_large = f"the body is larger than the limit of {max_bytes:,} bytes"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise ApiError(413, too_large)
    raw = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS) as deadline:
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > max_bytes:
                    raise ApiError(413, too_large)
                if wait_if_large and len(raw) > LARGE_BODY_BYTES:
                    deadline.reschedule(None)
                    await wait_if_large()
                    wait_if_large = None
                    deadline.reschedule(asyncio.get_running_loop().time() + _BODY_SECONDS)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    media_type = request.headers.get("content-type", "application/json").partition(";")[0]
    if raw and media_type.strip().lower() != "application/json":
        raise ApiError(400, "send the body as JSON, with `Content-Type: application/json`")
    return bytes(raw).removeprefix(b"\xef\xbb\xbf")


def parse_body(raw: bytes) -> Any:
    """The value of a JSON body. Unlike `json`, it refuses lone surrogates and deep nesting."""
    try:
        parsed = from_json(raw or b"null")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if isinstance(parsed, dict) and len(parsed) > MAX_FIELDS:
        raise ApiError(400, f"the body has more fields than the limit of {MAX_FIELDS}")
    return parsed
