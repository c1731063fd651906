"""How trainers describe and pack the tensors that they send."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.protocol.commands import RefusedError

FLATTENED_BUCKET = "flattened_bucket"  # The `load_format` with all tensors' bytes in one buffer.
_FLOAT_NAMES = "bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"
_DTYPE_NAMES = *_FLOAT_NAMES, "uint8", "int8", "int16", "int32", "int64", "bool"


def parse_dtype(name: str) -> torch.dtype:
    """The dtype of a name such as `bfloat16` or `torch.bfloat16`."""
    name = name.removeprefix("torch.")
    if name not in _DTYPE_NAMES:
        raise RefusedError(f"the type {name[:40]!r} is not one of {', '.join(_DTYPE_NAMES)}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def byte_count(dtype: torch.dtype, shape: Sequence[int]) -> int:
    """The size of a tensor. A shape with anything but natural numbers is refused."""
    if not all(type(size) is int and size >= 0 for size in shape):
        raise RefusedError(f"{str(shape)[:80]} is not a shape")
    return math.prod(shape) * dtype.itemsize


def unpack(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Views bytes as a tensor. They are copied only if they are not aligned."""
    if len(data) != byte_count(dtype, shape):
        raise RefusedError(f"{len(data):,} bytes do not make a {dtype} tensor of {list(shape)}")
    aligned = data.clone() if data.storage_offset() % dtype.itemsize else data
    return aligned.view(dtype).view(list(shape))
