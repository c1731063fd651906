"""Copies to the device that never wait for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

_INLINE_BYTES = 64 << 10  # CUDA takes so much from any memory without waiting.


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    host = torch.from_numpy(array := np.asarray(values, dtype=dtype))
    if device.type == "cuda" and array.nbytes > _INLINE_BYTES:
        host = host.pin_memory()  # Torch keeps the block from being reused until the copy has run.
    return host.to(device, non_blocking=True)
