"""The scheduler's own health check, and the standard service."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from grpc_health.v1 import health_pb2
from smg_grpc_proto import sglang_scheduler_pb2 as pb

from appliance.frontend.api.grpc.methods import Rpc
from appliance.web.errors import not_found

_SERVICES = "", "sglang.grpc.scheduler.SglangScheduler"
_WATCH_SECONDS = 0.1


async def health_check(asked: Any, rpc: Rpc) -> Any:
    unavailable_reason = rpc.frontend.service.unavailable_reason
    return pb.HealthCheckResponse(
        healthy=not unavailable_reason, message=unavailable_reason or "ready"
    )


async def check(asked: Any, rpc: Rpc) -> Any:
    if asked.service not in _SERVICES:
        raise not_found("service", asked.service)
    return health_pb2.HealthCheckResponse(status=_status(asked.service, rpc))


async def list_all(asked: Any, rpc: Rpc) -> Any:
    statuses = {name: {"status": _status(name, rpc)} for name in _SERVICES}
    return health_pb2.HealthListResponse(statuses=statuses)


async def watch(asked: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    """It ends with the drain, which it would otherwise hold up."""
    last = ""
    while True:
        is_last = rpc.frontend.service.is_draining
        if (status := _status(asked.service, rpc)) != last:
            yield health_pb2.HealthCheckResponse(status=(last := status))
        if is_last:
            return
        await asyncio.sleep(_WATCH_SECONDS)


def _status(service: str, rpc: Rpc) -> str:
    if service not in _SERVICES:
        return "SERVICE_UNKNOWN"
    return "NOT_SERVING" if rpc.frontend.service.unavailable_reason else "SERVING"
