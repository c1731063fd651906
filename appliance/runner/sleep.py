"""Releases one rank's device memory, and takes it again."""

from collections.abc import Iterable

import torch
from torch import Tensor

from appliance.kernels.download import Fence
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Memory


class ReleasableMemory:
    """A rank's device memory, by the tags that a trainer names."""

    def __init__(self, weights: Iterable[Tensor], scratch: Iterable[Tensor]) -> None:
        self.released: frozenset[Memory] = frozenset()
        self._regions: dict[Memory, _Region] = {
            "weights": _Region(weights, keeps_values=True),
            "kv_cache": _Region(scratch, keeps_values=False),
            "cuda_graph": _Region([], keeps_values=False),  # Graphs go with any of the three.
        }

    def release(self, tag: Memory) -> int:
        """Returns the bytes that were freed."""
        if tag in self.released:
            return 0
        num_bytes = self._regions[tag].release()
        self.released |= {tag}
        return num_bytes

    def resume(self, tag: Memory) -> None:
        if tag in self.released:
            self._regions[tag].resume()
            self.released -= {tag}


class _Region:
    """Tensors whose storage is shrunk to nothing, and grown again.

    Views follow their storage to its new address. CUDA graphs do not, and must be captured again.
    """

    def __init__(self, tensors: Iterable[Tensor], *, keeps_values: bool) -> None:
        """`keeps_values` saves the tensors in host memory. Otherwise they come back as zeros."""
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        self._blocks = [
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for storage in storages.values()
            if storage.resizable()  # On the CPU, KV pages are not.
        ]
        self._keeps_values = keeps_values
        self._on_host: list[Tensor] = []

    def release(self) -> int:
        if self._keeps_values:
            self._on_host = [
                torch.empty(len(block), dtype=torch.uint8, pin_memory=block.is_cuda).copy_(block)
                for block in self._blocks
            ]
        self._free()
        return sum(len(block) for block in self._blocks)

    def resume(self) -> None:
        try:
            for block in self._blocks:
                block.untyped_storage().resize_(len(block))
        except torch.OutOfMemoryError:
            self._free()
            raise RefusedError("the device has no room: free it", "conflict") from None
        for index, block in enumerate(self._blocks):
            if self._keeps_values:
                block.copy_(self._on_host[index])
            else:
                block.zero_()
        if self._blocks:
            Fence(self._blocks[0].device).wait()
        self._on_host = []

    def _free(self) -> None:
        for block in self._blocks:
            block.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
