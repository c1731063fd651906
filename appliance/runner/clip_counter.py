"""Counts the values that did not fit an FP8 KV cache, without waiting for the device."""

import torch


class ClipCounter:
    """A count that kernels add to on the device, and its copy on the host."""

    def __init__(self, device: torch.device) -> None:
        self.on_device = torch.zeros(1, dtype=torch.int64, device=device)
        self._on_host = torch.zeros(1, dtype=torch.int64, pin_memory=device.type == "cuda")

    def clear(self) -> None:
        """Forgets the steps that have been launched so far. It must precede the first `read`."""
        self.on_device.zero_()

    def read(self) -> int:
        """Starts a copy of the count, and returns the last one that has arrived."""
        self._on_host.copy_(self.on_device, non_blocking=True)
        return int(self._on_host)
