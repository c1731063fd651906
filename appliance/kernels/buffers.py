"""The runner's fixed buffers, as kernels and the distributed code see them."""

import math
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import torch

from appliance.kernels.interface import Batch, Slots


class PagedBatch(NamedTuple):
    """A step's batch in one cache group: its page tables, and where each token's KV goes."""

    slots: Slots
    batch: Batch
    num_pages: int


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new buffer. On the CPU, its memory is taken only as it is written to."""
    if device.type != "cpu" or not all(shape):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def point_at(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Makes a tensor another view of `source`, for all who hold it."""
    tensor.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def reallocate(shapes: Sequence[tuple[torch.Tensor, tuple[int, ...]]]) -> None:
    """Gives each buffer a new shape and zeros, in place. Views of it must be made again.

    All the old memory is freed first, since a GPU may not hold both.
    """
    for buffer, _ in shapes:
        if buffer.is_cuda:
            torch.cuda.synchronize(buffer.device)
            buffer.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    for buffer, shape in shapes:
        point_at(buffer, zeros(shape, buffer.dtype, buffer.device))
