"""Releases one rank's device memory, and takes it again."""

from collections.abc import Iterable

import torch
from torch import Tensor

from appliance.kernels.buffers import zeros
from appliance.kernels.download import Fence
from appliance.kernels.host_memory import pin
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Memory


class ReleasableMemory:
    """A rank's device memory, by the tags that a trainer names.

    A storage is shrunk to nothing, and grown again. Views follow it to its new address. CUDA graphs
    do not, and must be captured again.
    """

    def __init__(self, weights: Iterable[Tensor], scratch: Iterable[Tensor]) -> None:
        self.released: frozenset[Memory] = frozenset()
        self._scratch = list(scratch)
        self._blocks: dict[Memory, list[Tensor]] = {
            "weights": _storages_of(weights),
            "cuda_graph": [],  # Graphs go with any of the three.
        }
        self._copy: _HostCopy | None = None

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def save_weights(self, version: str | None) -> None:
        """Copies the weights to host memory, unless this version is there already."""
        self._copy = self._copy or _HostCopy(self._blocks["weights"])
        if version is None or version != self._copy.version:
            self._copy.version = None
            for on_host, block in zip(self._copy.blocks, self._blocks["weights"], strict=True):
                on_host.copy_(block)
            self._copy.version = version

    def drop_copy(self) -> None:
        if "weights" not in self.released:
            self._copy = None

    def release(self, tag: Memory, version: str | None = None) -> int:
        """Returns the bytes that were freed. `version` is as for `save_weights`."""
        if tag in self.released:
            return 0
        if tag == "weights":
            self.save_weights(version)
        elif tag == "kv_cache":  # A pool that was resized has another storage.
            self._blocks[tag] = _storages_of(self._scratch)
        _free(self._blocks[tag])
        self.released |= {tag}
        return sum(len(block) for block in self._blocks[tag])

    def resume(self, tag: Memory) -> None:
        """The weights come back with their values, and all else as zeros."""
        if tag not in self.released:
            return
        blocks = self._blocks[tag]
        try:
            for block in blocks:
                block.untyped_storage().resize_(len(block))
        except torch.OutOfMemoryError:
            _free(blocks)
            raise RefusedError("the device has no room: free it", "conflict") from None
        for index, block in enumerate(blocks):
            if tag == "weights":
                assert self._copy
                block.copy_(self._copy.blocks[index], non_blocking=True)
            else:
                block.zero_()
        if blocks:
            Fence(blocks[0].device).wait()
        self.released -= {tag}
        if tag == "weights" and not blocks[0].is_cuda:  # Only pinned memory is slow to get again.
            self.drop_copy()


class _HostCopy:
    """Host memory for the weights, which is pinned while this lives."""

    def __init__(self, device_blocks: list[Tensor]) -> None:
        self.version: str | None = None
        self.blocks: list[Tensor] = []
        for block in device_blocks:  # One at a time, since pinning can hold up a step's launches.
            self.blocks.append(zeros((len(block),), torch.uint8, torch.device("cpu")))
            if block.is_cuda and len(block):
                pin(self.blocks[-1], self, "the host has too little memory for the weights")


def _storages_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each storage that can be freed, as bytes. On the CPU, KV pages cannot."""
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
    return [
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for storage in storages.values()
        if storage.resizable()
    ]


def _free(blocks: list[Tensor]) -> None:
    for block in blocks:
        block.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
