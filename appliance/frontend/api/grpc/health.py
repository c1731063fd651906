"""The scheduler service's own health check, and gRPC's standard health service."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from grpc_health.v1 import health_pb2
from smg_grpc_proto import sglang_scheduler_pb2 as pb

from appliance.frontend.api.grpc.methods import Rpc
from appliance.web.errors import not_found

_SERVICES = "", "sglang.grpc.scheduler.SglangScheduler"
_WATCH_SECONDS = 0.1


async def health_check(message: Any, rpc: Rpc) -> Any:
    unavailable_reason = rpc.frontend.service.unavailable_reason
    return pb.HealthCheckResponse(
        healthy=not unavailable_reason, message=unavailable_reason or "ready"
    )


async def check(message: Any, rpc: Rpc) -> Any:
    if message.service not in _SERVICES:
        raise not_found("service", message.service)
    return health_pb2.HealthCheckResponse(status=_status(message.service, rpc))


async def list_all(message: Any, rpc: Rpc) -> Any:
    statuses = {name: {"status": _status(name, rpc)} for name in _SERVICES}
    return health_pb2.HealthListResponse(statuses=statuses)


async def watch(message: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    """Streams each change of status, until a drain begins, which it would otherwise hold up."""
    last_status = ""
    while True:
        is_draining = rpc.frontend.service.is_draining
        status = _status(message.service, rpc)
        if status != last_status:
            last_status = status
            yield health_pb2.HealthCheckResponse(status=status)
        if is_draining:
            return
        await asyncio.sleep(_WATCH_SECONDS)


def _status(service: str, rpc: Rpc) -> str:
    if service not in _SERVICES:
        return "SERVICE_UNKNOWN"
    return "NOT_SERVING" if rpc.frontend.service.unavailable_reason else "SERVING"
