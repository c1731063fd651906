"""Checksums that are computed where the tensor is. They catch accidents, not forgeries."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from appliance.kernels.interface import CHECKSUM_FACTOR

CHUNK = 1 << 24  # Elements that are worked on at once, which bounds the temporary memory.


def chunk_sum(chunk: Tensor, first: int) -> int:
    """Of the flat elements from `first` on. A tensor's is the sum of its chunks'."""
    data = chunk.view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    start = first * chunk.itemsize // 8
    mixed = torch.arange(start, start + len(data) // 8, device=chunk.device)
    mixed.mul_(CHECKSUM_FACTOR).add_(data.view(torch.int64))
    for _ in range(2):
        mixed.bitwise_xor_(mixed >> 32).mul_(CHECKSUM_FACTOR)
    return int(mixed.sum())


def tensor_sum(tensor: Tensor) -> int:
    chunks = enumerate(tensor.view(-1).split_with_sizes(chunk_sizes(tensor.numel(), CHUNK)))
    return sum(chunk_sum(chunk, index * CHUNK) for index, chunk in chunks) % 2**64


def chunk_sizes(total: int, size: int) -> list[int]:
    return [min(size, total - first) for first in range(0, total, size)]


def checksum(sums: Mapping[str, int]) -> str:
    return hashlib.sha256(str(sorted(sums.items())).encode()).hexdigest()
