"""How trainers describe and pack tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.protocol.commands import RefusedError

BUCKET = "flattened_bucket"
_DTYPES = (
    "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 uint8 int8 int16 int32 int64 bool"
)


def dtype_named(name: str) -> torch.dtype:
    if (name := name.removeprefix("torch.")) not in _DTYPES.split():
        raise RefusedError(f"the type {name[:40]!r} is not one of {_DTYPES.replace(' ', ', ')}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def byte_count(dtype: torch.dtype, shape: Sequence[int]) -> int:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise RefusedError(f"{str(shape)[:80]} is not a shape")
    return math.prod(shape) * dtype.itemsize


def unpack(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """From bytes, which need not be aligned."""
    if len(data) != byte_count(dtype, shape):
        raise RefusedError(f"{len(data):,} bytes do not make a {dtype} tensor of {list(shape)}")
    aligned = data.clone() if data.storage_offset() % dtype.itemsize else data
    return aligned.view(dtype).view(list(shape))
