"""Copies from the device that never wait for it."""

import torch
from torch import Tensor

from appliance.kernels.interface import as_bytes


def download(tensor: Tensor) -> Tensor:
    """The copy may be read once a later `Fence` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


def to_bytes(tensor: Tensor) -> bytes:
    return as_bytes(tensor.cpu().contiguous()).numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    """Flat, on the host."""
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


class Fence:
    """A point in the device's stream of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    @property
    def is_passed(self) -> bool:
        return not self._event or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
