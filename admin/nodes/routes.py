"""The routes of status, nodes, metrics and health."""

import asyncio

from fastapi import Response

from admin.context import Admin
from admin.fields import Page, PagingQuery
from admin.nodes.models import SERVING, NodeOut, Status
from appliance.access.keys import Scope
from appliance.telemetry.exposition import CONTENT_TYPE
from appliance.web.errors import unavailable
from appliance.web.routing import needs, new_router, public

router = new_router()


@router.get("/admin/v1/status", openapi_extra=needs(Scope.METRICS))
async def get_status(admin: Admin) -> Status:
    """Returns this appliance's state and load, even while the database is down."""
    status = admin.nodes.status()
    status.memory = await asyncio.to_thread(admin.nodes.memory)
    return status


@router.get("/admin/v1/nodes", openapi_extra=needs(Scope.METRICS))
def list_nodes(admin: Admin, paging: PagingQuery) -> Page[NodeOut]:
    """Lists the appliances that share the database, newest first."""
    return admin.nodes.page(paging)


@router.get("/metrics", openapi_extra=needs(Scope.METRICS))
def metrics(admin: Admin) -> Response:
    """Returns all the metrics of the data port, and each tenant's usage."""
    return Response(admin.exposition.render(), media_type=CONTENT_TYPE)


@router.get("/health", openapi_extra=public())
@router.get("/liveness", openapi_extra=public())
async def health() -> Response:
    """Answers 200 while the admin process runs."""
    return Response()


@router.get("/ready", openapi_extra=public())
async def ready(admin: Admin) -> Response:
    """Answers 200 while the appliance is ready or paused, and 503 otherwise."""
    state = admin.nodes.status().state
    if state not in SERVING:
        raise unavailable(f"the appliance's state is {state}")
    return Response()
