"""Reads a request body that is either JSON, or the same fields as a form with files."""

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
from appliance.web.routing import authorize_again, read_json

Uploads = list[tuple[str, BinaryIO]]  # With their names.
Fields = TypeVar("Fields", bound=BaseModel)
_STALL_SECONDS = 120


def body_schema(fields: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI description of such a body, for the route's `openapi_extra`."""
    plain = fields.model_json_schema()
    files = {"files": {"type": "array", "items": {"type": "string", "format": "binary"}}}
    form = plain | {"properties": plain["properties"] | files}
    content = {"application/json": {"schema": plain}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(
    request: Request, model: type[Fields], max_bytes: int, fix: str
) -> tuple[Fields, Uploads]:
    """Returns the validated fields and the uploaded files. `fix` ends the message of a 413.

    The files are nameless and temporary, so they go with the last reference to them.
    """
    uploads = []
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        parser = MultiPartParser(
            request.headers, _limited_stream(request, max_bytes, fix), max_files=64
        )
        try:
            items = (await parser.parse()).multi_items()
        except (MultiPartException, FormParserError) as error:
            raise ApiError(400, f"the form cannot be read: {error}") from None
        uploads = [(v.filename or name, v.file) for name, v in items if isinstance(v, UploadFile)]
        values = {name: value for name, value in items if isinstance(value, str) and value}
    else:
        values = await read_json(request)
    authorize_again(request)
    try:
        return model.model_validate(values), uploads
    except ValidationError as error:
        errors = [detail | {"loc": ("body", *detail["loc"])} for detail in error.errors()]
        raise RequestValidationError(errors) from None


async def _limited_stream(request: Request, max_bytes: int, fix: str) -> AsyncGenerator[bytes]:
    too_large = ApiError(413, f"the upload is over {max_bytes:,} bytes: {fix}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    stream = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(stream, b""), _STALL_SECONDS):
            size += len(chunk)
            if size > max_bytes:
                raise too_large
            yield chunk
    except TimeoutError:
        raise ApiError(408, f"the upload stalled for {_STALL_SECONDS} s") from None
