import asyncio

from fastapi import Response

from admin.context import Admin
from admin.fields import Page, PageOf
from admin.nodes.models import SERVING, NodeOut, Status
from appliance.access.keys import Scope
from appliance.telemetry.exposition import CONTENT_TYPE
from appliance.web.errors import unavailable
from appliance.web.routing import needs, new_router, public

router = new_router()


@router.get("/admin/v1/status", openapi_extra=needs(Scope.METRICS))
async def get_status(admin: Admin) -> Status:
    status = admin.nodes.status()
    status.memory = await asyncio.to_thread(admin.nodes.memory)
    return status


@router.get("/admin/v1/nodes", openapi_extra=needs(Scope.METRICS))
def list_nodes(admin: Admin, paging: PageOf) -> Page[NodeOut]:
    return admin.nodes.page(paging)


@router.get("/metrics", openapi_extra=needs(Scope.METRICS))
def metrics(admin: Admin) -> Response:
    """All that the data port shows, and each tenant's use."""
    return Response(admin.exposition.render(), media_type=CONTENT_TYPE)


@router.get("/health", openapi_extra=public())
@router.get("/liveness", openapi_extra=public())
async def health() -> Response:
    return Response()


@router.get("/ready", openapi_extra=public())
async def ready(admin: Admin) -> Response:
    if (state := admin.nodes.status().state) not in SERVING:
        raise unavailable(f"the appliance's state is {state}")
    return Response()
