"""Copies between host and device that never wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype=dtype))
    # Torch keeps a pinned block from being reused until the copy from it has run.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """The copy may be read once a later `Fence` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Fence:
    """A point in the device's stream of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
