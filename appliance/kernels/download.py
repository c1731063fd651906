"""Device-to-host copies, and the fence that tells when one has arrived."""

import torch
from torch import Tensor

from appliance.kernels.interface import as_bytes


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which may be read once a later `Fence` has passed."""
    return tensor.to("cpu", non_blocking=True)


def to_bytes(tensor: Tensor) -> bytes:
    """Returns a tensor's elements as bytes, and waits for the device to do so."""
    return as_bytes(tensor.cpu().contiguous()).numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    """Returns the flat host tensor that has these bytes."""
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


class Fence:
    """A CUDA event, recorded on the current stream when it is created. On a CPU it has passed."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    @property
    def is_passed(self) -> bool:
        return not self._event or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
