"""Reads a weight update's tensors from safetensors files."""

import json
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from appliance.config.errors import first_line
from appliance.models.weight_table import NamedTensors
from appliance.protocol.commands import RefusedError

_HEADER_LENGTH_BYTES = 8
_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U8": torch.uint8,  # The FP8 codes in a snapshot.
}


def tensor_names(paths: Iterable[str]) -> list[str]:
    """The names of the tensors in these files. A damaged or truncated file is refused."""
    names: list[str] = []
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                names += file.keys()
        except (SafetensorError, OSError) as error:
            raise RefusedError(f"cannot read {Path(path).name}: {first_line(error)}") from None
    return names


def read_files(paths: Iterable[str], is_wanted: Callable[[str], object]) -> NamedTensors:
    """Yields the wanted tensors of these files, one at a time.

    They are read and not memory-mapped: a trainer that rewrote a mapped file would kill the engine.
    """
    for path in paths:
        names = tensor_names([path])
        with open(path, "rb") as file:
            header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_bytes))
            data_start = _HEADER_LENGTH_BYTES + header_bytes
            for name in filter(is_wanted, names):
                yield name, _read_tensor(file, data_start, name, header[name])


def _read_tensor(file: BufferedReader, data_start: int, name: str, entry: dict[str, Any]) -> Tensor:
    dtype = _DTYPES.get(entry["dtype"])
    if dtype is None:
        raise RefusedError(f"{name[:200]} is of type {entry['dtype']}: send 16- or 32-bit floats")
    start, stop = entry["data_offsets"]
    data = torch.empty(stop - start, dtype=torch.uint8)
    file.seek(data_start + start)
    if file.readinto(data.numpy().data) != len(data):
        raise RefusedError(f"{Path(file.name).name} changed while it was read")
    return data.view(dtype).view(entry["shape"])
