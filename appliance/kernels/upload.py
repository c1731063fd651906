"""Host-to-device copies that never wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

_MAX_PAGEABLE_BYTES = 64 << 10  # CUDA copies this much from pageable memory without waiting.


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Returns the values as a tensor on `device`, whose copy is queued on the current stream."""
    array = np.asarray(values, dtype=dtype)
    host = torch.from_numpy(array)
    if device.type == "cuda" and array.nbytes > _MAX_PAGEABLE_BYTES:
        host = host.pin_memory()  # Torch keeps the block from being reused until the copy has run.
    return host.to(device, non_blocking=True)
