"""/v1/files and /v1/batches, which admin answers."""

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.admin_proxy import ProxiedResponse, checked_id
from appliance.frontend.context import Frontend
from appliance.web.errors import ApiError
from appliance.web.fields import MAX_UPLOAD_BYTES
from appliance.web.routing import needs, new_router

router = new_router("/v1")
_INFERENCE = needs(Scope.INFERENCE)


@router.post("/files", openapi_extra=_INFERENCE)
async def upload_file(request: Request, frontend: Frontend) -> Response:
    """Uploads a file, as a form with `file`, `purpose`, and perhaps `expires_after[seconds]`."""
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise ApiError(413, f"the upload is over {MAX_UPLOAD_BYTES:,} bytes: split the file")
    return ProxiedResponse(frontend.admin, request, "/stored/files")


@router.get("/files", openapi_extra=_INFERENCE)
async def list_files(request: Request, frontend: Frontend) -> Response:
    """Lists the tenant's files. The query takes `purpose`, `after`, `limit` and `order`."""
    return ProxiedResponse(frontend.admin, request, "/stored/files")


@router.get("/files/{file_id}", openapi_extra=_INFERENCE)
@router.delete("/files/{file_id}", openapi_extra=_INFERENCE)
async def file(file_id: str, request: Request, frontend: Frontend) -> Response:
    return ProxiedResponse(frontend.admin, request, f"/stored/files/{checked_id('file', file_id)}")


@router.get("/files/{file_id}/content", openapi_extra=_INFERENCE)
async def file_content(file_id: str, request: Request, frontend: Frontend) -> Response:
    return ProxiedResponse(
        frontend.admin, request, f"/stored/files/{checked_id('file', file_id)}/content"
    )


@router.post("/batches", openapi_extra=_INFERENCE)
@router.get("/batches", openapi_extra=_INFERENCE)
async def batches(request: Request, frontend: Frontend) -> Response:
    """Lists batches, or creates one.

    A new one has `input_file_id`, `endpoint`, `metadata` and `output_expires_after`.
    """
    return ProxiedResponse(frontend.admin, request, "/stored/batches")


@router.get("/batches/{batch_id}", openapi_extra=_INFERENCE)
async def batch(batch_id: str, request: Request, frontend: Frontend) -> Response:
    return ProxiedResponse(
        frontend.admin, request, f"/stored/batches/{checked_id('batch', batch_id)}"
    )


@router.post("/batches/{batch_id}/cancel", openapi_extra=_INFERENCE)
async def cancel_batch(batch_id: str, request: Request, frontend: Frontend) -> Response:
    path = f"/stored/batches/{checked_id('batch', batch_id)}/cancel"
    return ProxiedResponse(frontend.admin, request, path)
