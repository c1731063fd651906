"""Host memory that a GPU reads and writes directly."""

import math
import weakref

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.kernels.buffers import zeros


def pin(memory: Tensor, owner: object, advice: str) -> None:
    """Pins a tensor while `owner` lives. Torch's own blocks are rounded up to a power of two."""
    error = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    if int(error):
        raise StartError(f"cannot pin {memory.nbytes / 1e9:.1f} GB: {advice}")
    weakref.finalize(owner, _unpin, memory).atexit = False


def mapped_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor of `device` whose data lies in host memory. It cannot be resized."""
    if device.type != "cuda":
        return zeros(shape, dtype, device)
    memory = _MappedMemory(math.prod(shape) * dtype.itemsize)
    return torch.as_tensor(memory, device=device).view(dtype).view(shape)


class _MappedMemory:
    """Pinned bytes, which have the same address on the GPU. Torch keeps this alive."""

    def __init__(self, num_bytes: int) -> None:
        memory = zeros((num_bytes,), torch.uint8, torch.device("cpu"))
        pin(memory, self, "this model needs that much host memory")
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (memory.data_ptr(), False),
            "version": 2,
        }


def _unpin(memory: Tensor) -> None:
    """Runs before it is freed, or CUDA would refuse whatever next gets its address."""
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
