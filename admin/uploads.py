"""The body of a call that takes JSON, or the same fields as a form with files."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, BinaryIO, TypeVar

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from appliance.web.errors import ApiError
from appliance.web.routing import read_json

Uploads = list[tuple[str, BinaryIO]]  # With their names.
Fields = TypeVar("Fields", bound=BaseModel)
_SILENT_SECONDS = 120


def body_schema(fields: type[BaseModel]) -> dict[str, Any]:
    """For the route's `openapi_extra`."""
    plain = fields.model_json_schema()
    files = {"files": {"type": "array", "items": {"type": "string", "format": "binary"}}}
    form = plain | {"properties": plain["properties"] | files}
    content = {"application/json": {"schema": plain}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(
    request: Request, kind: type[Fields], max_bytes: int, mend: str
) -> tuple[Fields, Uploads]:
    """The files are nameless and temporary, so they go with the last reference to them."""
    uploads = []
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        parser = MultiPartParser(request.headers, _limited(request, max_bytes, mend), max_files=64)
        try:
            items = (await parser.parse()).multi_items()
        except (MultiPartException, FormParserError) as error:
            raise ApiError(400, f"the form cannot be read: {error}") from None
        uploads = [(v.filename or name, v.file) for name, v in items if isinstance(v, UploadFile)]
        values = {name: value for name, value in items if isinstance(value, str) and value}
    else:
        values = await read_json(request)
    try:
        return kind.model_validate(values), uploads
    except ValidationError as error:
        faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from None


async def _limited(request: Request, max_bytes: int, mend: str) -> AsyncGenerator[bytes]:
    too_large = ApiError(413, f"the upload is over {max_bytes:,} bytes: {mend}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size, stream = 0, request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(stream, b""), _SILENT_SECONDS):
            if (size := size + len(chunk)) > max_bytes:
                raise too_large
            yield chunk
    except TimeoutError:
        raise ApiError(408, f"the upload stalled for {_SILENT_SECONDS} s") from None
