"""SGLang's pickles of CUDA IPC handles. Unpickling builds only inert records."""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from appliance.config.errors import first_line
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.wire import byte_count, dtype_named, unpack

_HANDLES = (
    "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified",
    "sglang.srt.patch_torch._rebuild_cuda_tensor_modified",
    "torch.multiprocessing.reductions.rebuild_cuda_tensor",
)
_RECORDS = (
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata",
    "sglang.srt.model_executor.model_runner.LocalSerializedTensor",
    "sglang.srt.model_executor.model_runner_components.weight_updater.LocalSerializedTensor",
)
_LABELS = (  # Named in a handle, and never called.
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage",
)
_COUNTER = re.compile(rb"/torch_\d+_\d+_\d+")  # The shared file in which torch counts users.
_COUNTERS = 10_000


class Handle(NamedTuple):
    """The arguments of torch's `rebuild_cuda_tensor`."""

    tensor_class: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_class: Any
    dtype: torch.dtype
    device: int | str  # SGLang's senders put the GPU's UUID here.
    memory: bytes
    storage_bytes: int
    storage_offset: int
    requires_grad: bool
    counter: bytes
    counter_offset: int
    event: bytes
    has_event: bool


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each answer is new or immutable, so that no pickle can alter anything that lasts."""
        full = f"{module}.{name}"
        if full in _HANDLES:
            return lambda *fields: Handle(*fields)
        if full in _RECORDS:
            return type("Record", (), {})
        if full in _LABELS:
            return full
        if full == "torch.Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return dtype_named(name)
        raise RefusedError(f"the pickle names {full[:200]}, which is not allowed")


def _load(data: bytes) -> Any:
    """The unpickler allocates whatever a length or a memo's index asks for. This scan does not."""
    for code, argument, _ in pickletools.genops(data):
        if code.name.endswith("PUT") and argument and argument > len(data):
            raise RefusedError("the pickle cannot be used: an index of its memo is too large")
    return _Unpickler(io.BytesIO(data)).load()


def read_pickle(data: bytes, open_handle: Callable[[Handle], Tensor]) -> list[tuple[str, Tensor]]:
    def tensor(value: Any) -> Tensor:
        if not isinstance(value, Handle):  # One nested pickle for each rank.
            (nested,) = value.values
            value = _load(nested)
        return open_handle(_checked(value))

    try:
        value = _load(data)
        if not isinstance(value, dict):
            return [(str(name), tensor(item)) for name, item in value]
        if not value["metadata"]:
            return []
        flat, tensors = tensor(value["flattened_tensor"]), []
        for entry in value["metadata"]:
            if not 0 <= entry.start_idx <= entry.end_idx <= len(flat):
                raise RefusedError(f"{str(entry.name)[:200]} lies outside its bucket")
            part = flat[entry.start_idx : entry.end_idx].view(torch.uint8)
            tensors.append((str(entry.name), unpack(part, entry.dtype, entry.shape)))
    except RefusedError:
        raise
    except Exception as error:  # A pickle can be wrong in any way.
        raise RefusedError(f"the pickle cannot be used: {first_line(error)[:200]}") from None
    return tensors


def _checked(handle: Handle) -> Handle:
    numbers = *handle.strides, handle.offset, handle.storage_bytes, handle.storage_offset
    byte_count(handle.dtype, [*handle.shape, *numbers, handle.counter_offset])
    pairs = zip(handle.shape, handle.strides, strict=True)
    last = handle.offset + sum((size - 1) * stride for size, stride in pairs)
    if (last + 1) * handle.dtype.itemsize > handle.storage_bytes:
        raise RefusedError("a tensor lies outside its storage")
    if not _COUNTER.fullmatch(handle.counter) or handle.counter_offset >= _COUNTERS:
        raise RefusedError("a handle's counter is not one of torch's")
    return handle


def open_on(device: torch.device, handle: Handle) -> Tensor:
    if device.type != "cuda":
        raise RefusedError("CUDA handles need a GPU: send safetensors")
    own = str(torch.cuda.get_device_properties(device).uuid)
    if isinstance(handle.device, str) and handle.device.removeprefix("GPU-") != own:
        raise RefusedError("the tensors are on another GPU than the engine")
    local = handle._replace(
        tensor_class=Tensor,
        storage_class=torch.storage.TypedStorage,
        device=device.index,
        requires_grad=False,
    )
    tensor: Tensor = rebuild_cuda_tensor(*local)
    return tensor
