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


async def read_request(request: Request, limit: int) -> ParsedRequest:
    raw = await read_body(request, limit)
    is_large = len(raw) > LARGE_BODY_BYTES
    parsed = await asyncio.to_thread(parse_body, raw) if is_large else parse_body(raw)
    return ParsedRequest(request, raw, parsed)


async def read_body(
    request: Request, limit: int, wait_for_room: Callable[[], Awaitable[object]] | None = None
) -> bytes:
    """The bytes of a JSON body.

    Reading pauses for `wait_for_room` once the body proves to be large, and so does the deadline.
    """
    too_large = f"the body is larger than the limit of {limit:,} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    raw = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS) as deadline:
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > limit:
                    raise ApiError(413, too_large)
                if wait_for_room and len(raw) > LARGE_BODY_BYTES:
                    deadline.reschedule(None)
                    await wait_for_room()
                    wait_for_room = None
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
