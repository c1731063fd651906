"""Checksums of tensors, computed on the tensor's device. They catch accidents, not forgeries.

Stored weight versions hold these values, so the arithmetic is a stored format.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from appliance.kernels.interface import CHECKSUM_FACTOR

CHUNK_ELEMENTS = 1 << 24  # So many are worked on at once, which bounds the temporary memory.
CHECKSUM_MODULUS = 2**64
_WORD_BYTES = 8


def chunk_checksum(chunk: Tensor, start: int) -> int:
    """The checksum of a flat tensor's elements from index `start` on.

    Each 64-bit word is hashed with its index, so a tensor's checksum is the sum of its chunks'.
    """
    data = chunk.view(torch.uint8)
    if len(data) % _WORD_BYTES or data.storage_offset() % _WORD_BYTES:
        data = torch.cat([data, data.new_zeros(-len(data) % _WORD_BYTES)])
    first_word = start * chunk.itemsize // _WORD_BYTES
    num_words = len(data) // _WORD_BYTES
    hashes = torch.arange(first_word, first_word + num_words, device=chunk.device)
    hashes.mul_(CHECKSUM_FACTOR).add_(data.view(torch.int64))
    for _ in range(2):
        hashes.bitwise_xor_(hashes >> 32).mul_(CHECKSUM_FACTOR)
    return int(hashes.sum())


def tensor_checksum(tensor: Tensor) -> int:
    flat = tensor.view(-1)
    starts = range(0, len(flat), CHUNK_ELEMENTS)
    total = sum(chunk_checksum(flat[start : start + CHUNK_ELEMENTS], start) for start in starts)
    return total % CHECKSUM_MODULUS


def model_checksum(tensor_checksums: Mapping[str, int]) -> str:
    """The checksum of a weight version, from those of its tensors by name."""
    return hashlib.sha256(str(sorted(tensor_checksums.items())).encode()).hexdigest()
