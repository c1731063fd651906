"""Weight snapshots: copies on disk of versions that could not otherwise be read again."""

import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from appliance.config.errors import first_line
from appliance.protocol.commands import RefusedError

_SHARD_BYTES = 1 << 30


def write_snapshot(folder: Path, names: Iterable[str], read: Callable[[str], Tensor]) -> list[str]:
    """Writes tensors to a folder of safetensors files, and returns their paths.

    The folder appears only once all its files are synced to the disk.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Replicas, and a fleet's nodes, write the same snapshot.
        temporary = folder.with_name(f".{folder.name}")
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir(parents=True)
        try:
            _write_shards(temporary, names, read)
            shutil.rmtree(folder, ignore_errors=True)
            temporary.rename(folder)
        except (SafetensorError, OSError) as error:
            raise RefusedError(f"cannot write the snapshot: {first_line(error)}") from None
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        return sorted(map(str, folder.iterdir()))


def prune_snapshots(root: Path, origin: str, *, num_kept: int, in_use: Collection[Path]) -> None:
    """Removes all but the newest snapshots of one origin, and those in use.

    A fleet's other models keep theirs under the same root, so those of other origins stay.
    """
    modified_at = {}
    for folder in root.glob("[!.]*"):
        if folder.name.rpartition("-")[0] in ("", origin):
            with suppress(FileNotFoundError):  # Another replica prunes too.
                modified_at[folder] = folder.stat().st_mtime
    newest_first = sorted(modified_at, key=modified_at.__getitem__, reverse=True)
    for folder in newest_first[num_kept:]:
        if folder not in in_use:
            shutil.rmtree(folder, ignore_errors=True)


def _write_shards(folder: Path, names: Iterable[str], read: Callable[[str], Tensor]) -> None:
    for index, shard in enumerate(_shards(names, read)):
        path = folder / f"model-{index:05}.safetensors"
        save_file(shard, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _shards(names: Iterable[str], read: Callable[[str], Tensor]) -> Iterator[dict[str, Tensor]]:
    """Reads the tensors a file's worth at a time, which bounds the host memory in use."""
    shard: dict[str, Tensor] = {}
    for name in names:
        shard[name] = read(name)
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard
