"""Reads SGLang's pickles of CUDA IPC handles. Unpickling builds only inert records."""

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
from appliance.weight_sync.wire import byte_count, parse_dtype, unpack

# The allow-list of the names that a pickle may use, in three kinds.
_REBUILD_FUNCTIONS = (
    "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified",
    "sglang.srt.patch_torch._rebuild_cuda_tensor_modified",
    "torch.multiprocessing.reductions.rebuild_cuda_tensor",
)
_RECORD_CLASSES = (
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata",
    "sglang.srt.model_executor.model_runner.LocalSerializedTensor",
    "sglang.srt.model_executor.model_runner_components.weight_updater.LocalSerializedTensor",
)
_UNCALLED_CLASSES = (  # A handle only names them.
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage",
)
# Torch counts a shared tensor's users in a file of shared memory, with so many counters.
_REF_COUNTER_FILE = re.compile(rb"/torch_\d+_\d+_\d+")
_REF_COUNTERS_PER_FILE = 10_000


class IpcHandle(NamedTuple):
    """A tensor in another process's GPU memory: the arguments of torch's `rebuild_cuda_tensor`."""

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


OpenHandle = Callable[[IpcHandle], Tensor]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that gives a harmless stand-in for each allowed name, and refuses the rest."""

    def find_class(self, module: str, name: str) -> Any:
        """Each answer is new or immutable, so that no pickle can alter anything that lasts."""
        qualified_name = f"{module}.{name}"
        if qualified_name in _REBUILD_FUNCTIONS:
            return lambda *fields: IpcHandle(*fields)
        if qualified_name in _RECORD_CLASSES:
            return type("Record", (), {})
        if qualified_name in _UNCALLED_CLASSES:
            return qualified_name
        if qualified_name == "torch.Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return parse_dtype(name)
        raise RefusedError(f"the pickle names {qualified_name[:200]}, which is not allowed")


def read_pickle(data: bytes, open_handle: OpenHandle) -> list[tuple[str, Tensor]]:
    """The named tensors of a pickle, which holds a list of them or one flattened bucket."""
    try:
        content = _unpickle(data)
        if isinstance(content, dict):
            return _read_bucket(content, open_handle)
        return [(str(name), _open_tensor(value, open_handle)) for name, value in content]
    except RefusedError:
        raise
    except Exception as error:  # A pickle can be wrong in any way.
        raise RefusedError(f"the pickle cannot be used: {first_line(error)[:200]}") from None


def open_on_device(device: torch.device, handle: IpcHandle) -> Tensor:
    """Maps the trainer's tensor into this process, with no copy."""
    if device.type != "cuda":
        raise RefusedError("CUDA handles need a GPU: send safetensors")
    gpu_uuid = str(torch.cuda.get_device_properties(device).uuid)
    if isinstance(handle.device, str) and handle.device.removeprefix("GPU-") != gpu_uuid:
        raise RefusedError("the tensors are on another GPU than the engine")
    local_handle = handle._replace(
        tensor_class=Tensor,
        storage_class=torch.storage.TypedStorage,
        device=device.index,
        requires_grad=False,
    )
    tensor: Tensor = rebuild_cuda_tensor(*local_handle)
    return tensor


def _unpickle(data: bytes) -> Any:
    # The unpickler allocates whatever a length or a memo's index asks for. This scan does not.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and argument and argument > len(data):
            raise RefusedError("the pickle cannot be used: an index of its memo is too large")
    return _RestrictedUnpickler(io.BytesIO(data)).load()


def _read_bucket(bucket: dict[str, Any], open_handle: OpenHandle) -> list[tuple[str, Tensor]]:
    if not bucket["metadata"]:
        return []
    flat = _open_tensor(bucket["flattened_tensor"], open_handle)
    tensors = []
    for entry in bucket["metadata"]:
        if not 0 <= entry.start_idx <= entry.end_idx <= len(flat):
            raise RefusedError(f"{str(entry.name)[:200]} lies outside its bucket")
        data = flat[entry.start_idx : entry.end_idx].view(torch.uint8)
        tensors.append((str(entry.name), unpack(data, entry.dtype, entry.shape)))
    return tensors


def _open_tensor(value: Any, open_handle: OpenHandle) -> Tensor:
    if not isinstance(value, IpcHandle):  # A `LocalSerializedTensor` has a pickle for each rank.
        (nested,) = value.values
        value = _unpickle(nested)
    _check_handle(value)
    return open_handle(value)


def _check_handle(handle: IpcHandle) -> None:
    """Refuses a handle through which torch would reach outside the tensor's or counter's memory."""
    offsets = handle.offset, handle.storage_bytes, handle.storage_offset, handle.counter_offset
    byte_count(handle.dtype, [*handle.shape, *handle.strides, *offsets])  # Only natural numbers.
    dimensions = zip(handle.shape, handle.strides, strict=True)
    last_index = handle.offset + sum((size - 1) * stride for size, stride in dimensions)
    if (last_index + 1) * handle.dtype.itemsize > handle.storage_bytes:
        raise RefusedError("a tensor lies outside its storage")
    is_torchs_file = _REF_COUNTER_FILE.fullmatch(handle.counter)
    if not is_torchs_file or handle.counter_offset >= _REF_COUNTERS_PER_FILE:
        raise RefusedError("a handle's counter is not one of torch's")
