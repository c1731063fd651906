"""The gRPC listener, and each method's handler and scopes."""

from types import MappingProxyType

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import sglang_scheduler_pb2 as pb

from appliance.access.keys import Scope
from appliance.config.errors import StartError
from appliance.frontend.api.grpc import control, events, health, inference, info
from appliance.frontend.api.grpc.methods import Method, MethodGuard
from appliance.frontend.api.sglang.loads import LOAD_READERS
from appliance.frontend.context import FrontendContext
from appliance.telemetry.traces import Tracing
from appliance.web.app import GuardedApp
from appliance.web.routing import needs, public

_INFERENCE_OR_WEIGHTS = Scope.INFERENCE, Scope.WEIGHTS
SCHEDULER = MappingProxyType(
    {
        "Generate": Method(inference.generate, needs(Scope.INFERENCE)),
        "Embed": Method(inference.embed, needs(Scope.INFERENCE)),
        "HealthCheck": Method(health.health_check, public()),
        "Abort": Method(control.abort, needs(*_INFERENCE_OR_WEIGHTS, action="request.abort")),
        "GetModelInfo": Method(info.model_info, needs(*_INFERENCE_OR_WEIGHTS)),
        "GetServerInfo": Method(info.server_info, needs(*_INFERENCE_OR_WEIGHTS)),
        "GetLoads": Method(info.loads, LOAD_READERS),
        "GetTokenizer": Method(info.tokenizer, needs(Scope.INFERENCE)),
        # The events hold all tenants' prompts.
        "SubscribeKvEvents": Method(events.subscribe, needs(Scope.ADMIN)),
        "FlushCache": Method(control.flush_cache, needs(Scope.WEIGHTS, action="cache.flush")),
        "StartProfile": Method(control.start_profile, needs(Scope.ADMIN, action="profile.start")),
        "StopProfile": Method(control.stop_profile, needs(Scope.ADMIN, action="profile.stop")),
        "LoadLoRAAdapter": Method(
            control.load_adapter, needs(Scope.ADAPTERS, action="adapter.create")
        ),
        "UnloadLoRAAdapter": Method(
            control.unload_adapter, needs(Scope.ADAPTERS, action="adapter.delete")
        ),
        "ListLoadedLoRAAdapters": Method(control.list_adapters, needs(Scope.ADAPTERS)),
    }
)
_HEALTH = MappingProxyType(
    {
        "Check": Method(health.check, public()),
        "Watch": Method(health.watch, public()),
        "List": Method(health.list_all, public()),
    }
)


class GrpcServer:
    """One frontend's gRPC server. All share a port, and the kernel spreads the connections."""

    def __init__(self, frontend: FrontendContext, app: GuardedApp, tracing: Tracing) -> None:
        self._address = frontend.config.grpc_address
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": min(frontend.config.http.max_body_bytes, 2**31 - 1),
            # Gateways ping idle connections, which by default counts as abuse.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
            # A burst is for the queue's limit to judge.
            "grpc.server.max_pending_requests": frontend.config.max_queued + 1000,
            "grpc.server.max_pending_requests_hard_limit": frontend.config.max_queued + 3000,
        }
        self._server = grpc.aio.server(options=[*options.items()])
        guard = MethodGuard(frontend, app, tracing)
        names = [reflection.SERVICE_NAME]
        for module, methods in (pb, SCHEDULER), (health_pb2, _HEALTH):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            # The health package is not pinned. A method that it gains is left unimplemented.
            served = [m for m in service.methods if module is pb or m.name in methods]
            handlers = guard.handlers(served, methods)
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )
            names.append(service.full_name)
        reflection.enable_server_reflection(names, self._server)  # Public, as /openapi.json is.

    async def start(self) -> None:
        try:
            self._server.add_insecure_port(self._address)
        except RuntimeError:
            raise StartError(f"cannot listen on {self._address}: check --grpc-port") from None
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
