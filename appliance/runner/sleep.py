"""Gives the device's memory back, and takes it again."""

from collections.abc import Iterable

import torch
from torch import Tensor

from appliance.kernels.download import Fence
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Memory


class Releasable:
    """Views follow their storage to its new address, but graphs do not: record them again."""

    def __init__(self, tensors: Iterable[Tensor], keep: bool) -> None:
        """With `keep`, the values wait in host memory. Without, they come back as zeros."""
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        self._blocks = [
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for storage in storages.values()
            if storage.resizable()  # On the CPU, KV pages are not.
        ]
        self._keep = keep
        self._saved: list[Tensor] = []

    def release(self) -> int:
        """Returns the bytes."""
        if self._keep:
            self._saved = [
                torch.empty(len(block), dtype=torch.uint8, pin_memory=block.is_cuda).copy_(block)
                for block in self._blocks
            ]
        self._free()
        return sum(map(len, self._blocks))

    def resume(self) -> None:
        try:
            for block in self._blocks:
                block.untyped_storage().resize_(len(block))
        except torch.OutOfMemoryError:
            self._free()
            raise RefusedError("the device has no room: free it", "conflict") from None
        for index, block in enumerate(self._blocks):
            block.copy_(self._saved[index]) if self._keep else block.zero_()
        if self._blocks:
            Fence(self._blocks[0].device).wait()
        self._saved = []

    def _free(self) -> None:
        for block in self._blocks:
            block.untyped_storage().resize_(0)
        torch.cuda.empty_cache()


def releasables(weights: Iterable[Tensor], scratch: Iterable[Tensor]) -> dict[Memory, Releasable]:
    return {
        "weights": Releasable(weights, keep=True),
        "kv_cache": Releasable(scratch, keep=False),
        "cuda_graph": Releasable([], keep=False),  # Graphs go with any of the three.
    }
