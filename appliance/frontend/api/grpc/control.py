"""The methods that change something. Each is the HTTP route of the same purpose."""

from typing import Any

from smg_grpc_proto import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.grpc.request import NAMES
from appliance.frontend.api.sglang import adapters, control
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.web.errors import invalid


async def abort(asked: Any, rpc: Rpc) -> Any:
    if not asked.request_id:
        raise invalid("request_id", "name a request")
    with rename_error_fields(NAMES):
        body = control.AbortRequest.read({"rid": asked.request_id})
    count = await control.abort(body, rpc.request, rpc.frontend, rpc.entry)
    return pb.AbortResponse(success=True, message=f"{count} sequences were ended")


async def flush_cache(asked: Any, rpc: Rpc) -> Any:
    """It needs no idle server, and so has no use for `timeout_s`."""
    reply = await control.flush_cache(rpc.request, rpc.frontend)
    return common_pb2.FlushCacheResponse(success=True, message=bytes(reply.body))


async def start_profile(asked: Any, rpc: Rpc) -> Any:
    fields = {field.name: value for field, value in asked.ListFields()}
    body = control.StartProfileRequest.read(fields | {"activities": [*asked.activities] or None})
    reply = await control.start_profile(rpc.request, rpc.frontend, body)
    return common_pb2.ProfileResponse(success=True, message=bytes(reply.body))


async def stop_profile(asked: Any, rpc: Rpc) -> Any:
    reply = await control.stop_profile(rpc.request, rpc.frontend)
    return common_pb2.ProfileResponse(success=True, message=bytes(reply.body))


async def load(asked: Any, rpc: Rpc) -> Any:
    fields = {"lora_name": _name(asked), "lora_path": asked.lora_path, "pinned": asked.pinned}
    body = adapters.LoadRequest.read(fields)
    reply = await adapters.load_lora_adapter(body, rpc.request, rpc.frontend)
    return pb.LoadLoRAAdapterResponse(success=True, loaded_lora_ids=[*reply["loaded_adapters"]])


async def unload(asked: Any, rpc: Rpc) -> Any:
    body = adapters.UnloadRequest.read({"lora_name": _name(asked)})
    reply = await adapters.unload_lora_adapter(body, rpc.request, rpc.frontend)
    return pb.UnloadLoRAAdapterResponse(success=True, loaded_lora_ids=[*reply["loaded_adapters"]])


async def list_adapters(asked: Any, rpc: Rpc) -> Any:
    reply, query = pb.ListLoadedLoRAAdaptersResponse(), "limit=1000"
    while query:
        page = await rpc.frontend.admin.call(rpc.request, f"/adapters?{query}", None, "GET")
        for adapter in page["data"]:
            name, path, pinned = adapter["name"], adapter["source"], adapter["pinned"]
            reply.loaded_adapters.add(lora_id=name, lora_name=name, lora_path=path, pinned=pinned)
        query = page["next_cursor"] and f"limit=1000&cursor={page['next_cursor']}"
    return reply


def _name(asked: Any) -> str:
    if not asked.lora_name:
        raise invalid("lora_name", "name the adapter")
    if asked.lora_id not in ("", asked.lora_name):
        raise invalid("lora_id", "an adapter's id is its name here: give lora_name for both")
    return str(asked.lora_name)
