"""Serves the console's files. They are public, and hold nothing of any appliance."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response

from appliance.web.errors import ApiError, not_found
from appliance.web.routing import new_router, public

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # So no text can ever become markup.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_NO_LIBRARIES = (
    "this installation was built without the console's libraries: "
    "install it again where the npm registry, or the one in NPM_CONFIG_REGISTRY, can be reached"
)


def pages_router() -> APIRouter:
    """The router of the console's static files.

    They are all read now, so a request's path is only ever a key of a dict.
    """
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    files = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    router = new_router()

    @router.get("/console/{name:path}", include_in_schema=False, openapi_extra=public())
    async def console_file(name: str, request: Request) -> Response:
        if name not in files:
            raise not_found("file", name)
        headers = _HEADERS | {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()[:16]}"'}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=headers)

    @router.get("/", include_in_schema=False, openapi_extra=public())
    async def console(request: Request) -> Response:
        if "libraries/uplot.js" not in files:
            raise ApiError(503, _NO_LIBRARIES)
        return await console_file("index.html", request)

    return router
