"""The gRPC methods that change something. Each calls the HTTP route of the same purpose."""

from typing import Any

from smg_grpc_proto import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.grpc.request import GRPC_FIELD_NAMES
from appliance.frontend.api.sglang import adapters, control
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.web.errors import invalid


async def abort(message: Any, rpc: Rpc) -> Any:
    if not message.request_id:
        raise invalid("request_id", "name a request")
    with rename_error_fields(GRPC_FIELD_NAMES):
        body = control.AbortRequest.read({"rid": message.request_id})
    count = await control.abort(body, rpc.request, rpc.frontend, rpc.audit_entry)
    return pb.AbortResponse(success=True, message=f"{count} sequences were ended")


async def flush_cache(message: Any, rpc: Rpc) -> Any:
    """Flushes the prefix cache, which needs no idle server, and so ignores `timeout_s`."""
    reply = await control.flush_cache(rpc.request, rpc.frontend)
    return common_pb2.FlushCacheResponse(success=True, message=bytes(reply.body))


async def start_profile(message: Any, rpc: Rpc) -> Any:
    fields = {field.name: value for field, value in message.ListFields()}
    body = control.StartProfileRequest.read(fields | {"activities": [*message.activities] or None})
    reply = await control.start_profile(rpc.request, rpc.frontend, body)
    return common_pb2.ProfileResponse(success=True, message=bytes(reply.body))


async def stop_profile(message: Any, rpc: Rpc) -> Any:
    reply = await control.stop_profile(rpc.request, rpc.frontend)
    return common_pb2.ProfileResponse(success=True, message=bytes(reply.body))


async def load_adapter(message: Any, rpc: Rpc) -> Any:
    fields = {
        "lora_name": _adapter_name(message),
        "lora_path": message.lora_path,
        "pinned": message.pinned,
    }
    body = adapters.LoadRequest.read(fields)
    reply = await adapters.load_lora_adapter(body, rpc.request, rpc.frontend)
    return pb.LoadLoRAAdapterResponse(success=True, loaded_lora_ids=[*reply["loaded_adapters"]])


async def unload_adapter(message: Any, rpc: Rpc) -> Any:
    body = adapters.UnloadRequest.read({"lora_name": _adapter_name(message)})
    reply = await adapters.unload_lora_adapter(body, rpc.request, rpc.frontend)
    return pb.UnloadLoRAAdapterResponse(success=True, loaded_lora_ids=[*reply["loaded_adapters"]])


async def list_adapters(message: Any, rpc: Rpc) -> Any:
    reply = pb.ListLoadedLoRAAdaptersResponse()
    query = "limit=1000"
    while True:
        page = await rpc.frontend.admin.call(rpc.request, f"/adapters?{query}", None, "GET")
        for adapter in page["data"]:
            reply.loaded_adapters.add(
                lora_id=adapter["name"],
                lora_name=adapter["name"],
                lora_path=adapter["source"],
                pinned=adapter["pinned"],
            )
        if not page["next_cursor"]:
            return reply
        query = f"limit=1000&cursor={page['next_cursor']}"


def _adapter_name(message: Any) -> str:
    if not message.lora_name:
        raise invalid("lora_name", "name the adapter")
    if message.lora_id not in ("", message.lora_name):
        raise invalid("lora_id", "an adapter's id is its name here: give lora_name for both")
    return str(message.lora_name)
