"""SGLang's routes for weight updates."""

import asyncio
import base64
import binascii
import tempfile
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Request
from pydantic import Field

from appliance.access.keys import Scope
from appliance.frontend.api.sglang.trainer import Trainer, UpdateRoute, succeeded
from appliance.frontend.context import Frontend
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.protocol import weights as actions
from appliance.protocol.weights import RunningPolicy
from appliance.web.auth import require
from appliance.web.fields import PerTensor, Text
from appliance.web.routing import caller_of, needs, new_router

router = new_router(kind=UpdateRoute)
_MAX_PAYLOAD_BYTES = 1 << 30
Result = dict[str, Any]


class GroupName(Body):
    """A weight update group, by name."""

    group_name: Text = "weight_update_group"


class InitGroup(GroupName):
    """The process group to join, through which a trainer broadcasts weights."""

    master_address: Label
    master_port: int
    rank_offset: int
    world_size: int
    backend: Label = "nccl"
    timeout_seconds: float | None = None


class Update(Body):
    """The fields of every weight update.

    `flush_cache` means nothing here: no prefix outlasts its weights.
    """

    weight_version: Text | None = None
    abort_all_requests: bool = False
    running_requests: RunningPolicy | None = None

    @property
    def running(self) -> RunningPolicy | None:
        return "abort" if self.abort_all_requests else self.running_requests


class FromDisk(Update):
    """A weight update from a checkpoint."""

    model_path: Label
    load_format: Literal["auto", "safetensors"] = "auto"
    keep_pause: bool = False


class FromGroup(Update, GroupName):
    """A weight update that a trainer broadcasts, with each tensor's name, dtype and shape."""

    names: PerTensor[str]
    dtypes: PerTensor[str]
    shapes: PerTensor[list[Annotated[int, Field(gt=-(2**63), lt=2**63)]]]
    load_format: Label | None = None


class FromTensor(Update):
    """A weight update whose tensors are in the request."""

    serialized_named_tensors: Annotated[list[str], Field(min_length=1, max_length=1)]
    load_format: Literal["safetensors", "flattened_bucket"] | None = None


class Begin(Body):
    """The start of a transaction of weight updates."""

    selector: Literal["all", "target"] = "all"


class NewLabel(Body):
    """A new version label for the same weights."""

    new_version: Text
    abort_all_requests: bool = True


class ByName(Body):
    """The tensor to read, and how much of it."""

    name: Label
    truncate_size: Annotated[int, Field(ge=1, lt=2**31)] = 100


class Check(Body):
    """What to do with the weights' checksums."""

    action: Literal["checksum", "snapshot", "compare"] = "checksum"


@router.post("/init_weights_update_group", openapi_extra=needs(Scope.WEIGHTS, action="group.join"))
async def init_group(body: InitGroup, trainer: Trainer) -> Result:
    fields = body.model_dump(exclude_none=True)
    await trainer.call_admin("/weight-groups", {"name": fields.pop("group_name")} | fields)
    return succeeded(f"Joined the group {body.group_name}.")


@router.post(
    "/destroy_weights_update_group", openapi_extra=needs(Scope.WEIGHTS, action="group.leave")
)
async def destroy_group(trainer: Trainer, body: GroupName | None = None) -> Result:
    name = (body or GroupName()).group_name
    await trainer.call_admin(f"/weight-groups/{quote(name, safe='')}", None, "DELETE")
    return succeeded(f"Left the group {name}.")


@router.post(
    "/update_weights_from_disk", openapi_extra=needs(Scope.WEIGHTS, action="weights.update")
)
async def update_from_disk(body: FromDisk, trainer: Trainer, frontend: Frontend) -> Result:
    fields = body.model_dump(include={"model_path", "keep_pause"})
    fields |= {
        "version": body.weight_version,
        "running_requests": body.running,
        "reuse_label": True,
    }
    version = await trainer.call_admin("/weight-versions", fields)
    num_paused = frontend.service.engine.load.waiting if body.keep_pause else 0
    label = version["version"] if version["active"] else None
    return _update_result(label) | {"num_paused_requests": num_paused}


@router.post(
    "/update_weights_from_distributed", openapi_extra=needs(Scope.WEIGHTS, action="weights.update")
)
async def update_from_group(body: FromGroup, trainer: Trainer) -> Result:
    source = actions.Broadcast(
        body.group_name, body.names, body.dtypes, body.shapes, body.load_format
    )
    action = actions.UpdateWeights(source, body.weight_version, body.running)
    return _update_result(
        await trainer.update(action, f"{len(body.names)} tensors of {body.group_name}")
    )


@router.post(
    "/update_weights_from_tensor",
    openapi_extra=needs(Scope.WEIGHTS, action="weights.update", max_body=_MAX_PAYLOAD_BYTES),
)
async def update_from_tensor(
    body: FromTensor, request: Request, trainer: Trainer, frontend: Frontend
) -> Result:
    """Updates weights from one base64 entry: a safetensors file, or if allowed SGLang's pickle."""
    try:
        data = await asyncio.to_thread(
            base64.b64decode, body.serialized_named_tensors[0], validate=True
        )
    except (binascii.Error, ValueError):
        data = b""  # The engine refuses it, which also drops the transaction that it is part of.
    is_pickle = data[:1] == b"\x80" and data[8:9] != b"{"
    if is_pickle and not frontend.config.allow_pickled_tensors:
        refusal = "pickles are not read: send safetensors, or start with --allow-pickled-tensors"
        await trainer.command(actions.UpdateWeights(None, refusal=refusal))
    if is_pickle:
        require(caller_of(request), Scope.ADMIN)
    frontend.incoming_tensors_dir.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(
        prefix="incoming-", dir=frontend.incoming_tensors_dir, buffering=0
    ) as file:
        await asyncio.to_thread(file.write, data)
        action = actions.UpdateWeights(
            actions.Payload(file.name, is_pickle), body.weight_version, body.running
        )
        return _update_result(await trainer.update(action, f"{len(data):,} bytes of tensors"))


@router.post("/begin_weight_update", openapi_extra=needs(Scope.WEIGHTS, action="weights.begin"))
async def begin_update(trainer: Trainer, body: Begin | None = None) -> Result:
    await trainer.change(actions.BeginUpdate())
    return succeeded("Updates are staged until /end_weight_update.")


@router.post("/end_weight_update", openapi_extra=needs(Scope.WEIGHTS, action="weights.end"))
async def end_update(trainer: Trainer) -> Result:
    label = await trainer.update(actions.EndUpdate())
    return _update_result(label) if label else succeeded("Ended.")


@router.post("/update_weight_version", openapi_extra=needs(Scope.WEIGHTS, action="weights.label"))
async def update_label(body: NewLabel, trainer: Trainer) -> Result:
    action = actions.UpdateWeights(
        None, body.new_version, "abort" if body.abort_all_requests else "in_place"
    )
    return _update_result(await trainer.update(action)) | {"new_version": body.new_version}


@router.get("/get_weight_version", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def get_label(frontend: Frontend) -> Result:
    """Returns the weights' version. Inside a transaction, that is the label that it will commit."""
    state = frontend.service.state
    return {"weight_version": state.staged_version or state.weight_version}


@router.get("/get_weights_by_name", openapi_extra=needs(Scope.WEIGHTS))
@router.post("/get_weights_by_name", openapi_extra=needs(Scope.WEIGHTS))
async def get_weights(body: ByName, trainer: Trainer) -> Any:
    return await trainer.json_response(actions.ReadWeight(body.name, body.truncate_size))


@router.post("/weights_checker", openapi_extra=needs(Scope.WEIGHTS))
async def check_weights(trainer: Trainer, body: Check | None = None) -> Result:
    checksums = await trainer.command(actions.CheckWeights((body or Check()).action))
    return succeeded("Checked.") | {"per_engine_checksum": checksums}


def _update_result(label: str | None) -> Result:
    return succeeded(f"Serving version {label}." if label else "Staged until its transaction ends.")
