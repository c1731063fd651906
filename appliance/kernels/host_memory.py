"""Host memory that a GPU reads and writes directly."""

import math
import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.kernels.buffers import zeros


def pin(memory: Tensor, owner: object, advice: str) -> None:
    """Pins a tensor while `owner` lives. Torch's own blocks are rounded up to a power of two."""
    error = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    if int(error):
        raise StartError(f"cannot pin another {memory.nbytes / 1e6:,.0f} MB: {advice}")
    weakref.finalize(owner, _unpin, memory).atexit = False


def resident_bytes(num_bytes: int) -> Tensor:
    """Returns zeros whose pages are already in memory, so that `pin` holds CUDA up only briefly."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # A fork would copy all pinned pages at once.
    with suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[:: mmap.PAGESIZE] = 0  # NumPy does this on one thread, without the interpreter's lock.
    return torch.from_numpy(array)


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
