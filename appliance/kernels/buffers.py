"""The runner's fixed buffers, as kernels and the distributed code see them."""

import math
import mmap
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
