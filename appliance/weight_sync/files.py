"""Tensors from safetensors files, and snapshots into them."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from appliance.config.errors import first_line
from appliance.protocol.commands import RefusedError

Tensors = Iterator[tuple[str, Tensor]]
_SHARD_BYTES = 1 << 30
_TYPES = (
    ("F16", torch.float16),
    ("BF16", torch.bfloat16),
    ("F32", torch.float32),
    ("F64", torch.float64),
)


def names_in(paths: Iterable[str]) -> list[str]:
    """Also checks that each file is whole."""
    names: list[str] = []
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                names += file.keys()
        except (SafetensorError, OSError) as error:
            raise RefusedError(f"cannot read {Path(path).name}: {first_line(error)}") from None
    return names


def read_files(paths: Iterable[str], is_wanted: Callable[[str], object]) -> Tensors:
    """Reads, and maps nothing: a trainer that rewrote a mapped file would kill the engine."""
    for path in paths:
        names = names_in([path])
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
            for name in filter(is_wanted, names):
                entry, (start, stop) = header[name], header[name]["data_offsets"]
                if not (dtype := dict(_TYPES).get(entry["dtype"])):
                    raise RefusedError(f"{name[:200]} is of type {entry['dtype']}: send floats")
                data = torch.empty(stop - start, dtype=torch.uint8)
                file.seek(8 + size + start)
                if file.readinto(data.numpy().data) != len(data):
                    raise RefusedError(f"{Path(path).name} changed while it was read")
                yield name, data.view(dtype).view(entry["shape"])


def write_snapshot(folder: Path, names: Iterable[str], read: Callable[[str], Tensor]) -> list[str]:
    """Whole and on the disk, or not at all. Returns its files."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Replicas, and a fleet's nodes, write the same one.
        return _write_snapshot(folder, names, read)


def _write_snapshot(folder: Path, names: Iterable[str], read: Callable[[str], Tensor]) -> list[str]:
    draft = folder.with_name(f".{folder.name}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        for index, shard in enumerate(_shards((name, read(name)) for name in names)):
            save_file(shard, path := draft / f"model-{index:05}.safetensors")
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except (SafetensorError, OSError) as error:
        raise RefusedError(f"cannot write the snapshot: {first_line(error)}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return sorted(map(str, folder.iterdir()))


def _shards(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        shard[name] = tensor
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard
