"""The stored copies: one file for each content digest."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from admin.adapters.convert import convert
from admin.adapters.peft_config import AdapterError
from admin.adapters.sources import AdapterFetcher, Uploads
from admin.import_roots import ImportRoots
from appliance.config.admin import ImportConfig
from appliance.config.layout import adaptable_modules
from appliance.config.paths import adapter_file
from appliance.config.private_files import is_locked, locked

NO_COPY = "its copy is not in this appliance's data folder, or shared folder"
_SCRATCH = ".import-"
_DAY = 86400
_OFF = "the model is an encoder, or the appliance has --max-loras-per-batch 0"


class Draft(NamedTuple):
    file: Path
    digest: str
    rank: int
    size: int


class AdapterStore:
    def __init__(self, folder: Path, config: ImportConfig, owner: str = "") -> None:
        """`owner` tells our scratch folders from those of other appliances."""
        shapes = str(adaptable_modules(config.model.spec))
        self.base = hashlib.sha256(shapes.encode()).hexdigest()[:16]
        self._folder = folder
        self._config = config
        self._preparing: dict[str, Path] = {}
        self._scratch = f"{_SCRATCH}{owner}"
        folder.mkdir(exist_ok=True)

    @contextmanager
    def prepare(
        self, source: str | Uploads, roots: ImportRoots, dtype: str = "float32", label: str = ""
    ) -> Iterator[Draft]:
        """A checked copy, which vanishes with the block unless it is kept."""
        if not self._config.max_rank:
            raise AdapterError(_OFF)
        with (
            tempfile.TemporaryDirectory(prefix=self._scratch, dir=self._folder) as name,
            locked(scratch := Path(name)),
        ):
            fetcher, file = AdapterFetcher(scratch, self._config.max_bytes), scratch / "copy"
            self._preparing[label] = scratch
            try:
                if isinstance(source, str):
                    fetcher.from_source(source, roots)
                else:
                    fetcher.from_uploads(source)
                measures = convert(scratch, file, self._config, dtype)
            finally:
                self._preparing.pop(label, None)
            with file.open("rb") as copy:
                os.fsync(copy.fileno())
                digest = hashlib.file_digest(copy, "sha256").hexdigest()
            yield Draft(file, digest, *measures)

    def bytes_received(self, label: str) -> int | None:
        """So far, of a copy that is being prepared."""
        with suppress(KeyError, OSError):
            files = self._preparing[label].rglob("*")
            return sum(f.stat().st_size for f in files if f.is_file() and f.name != "copy")
        return None

    def keep(self, draft: Draft) -> None:
        draft.file.replace(adapter_file(self._folder, draft.digest))
        with locked(self._folder) as folder:
            os.fsync(folder)

    def digests(self) -> set[str]:
        names = (name.rpartition(".") for name in os.listdir(self._folder))
        return {digest for digest, _, ending in names if ending == "safetensors"}

    def unavailable_reason(
        self, digest: str, base: str, rank: int, stored: Container[str]
    ) -> str | None:
        """Why this appliance cannot serve a version that is on record."""
        if not self._config.max_rank:
            return _OFF
        if base != self.base:
            return "it was registered for a base model of another shape"
        if rank > self._config.max_rank:
            return f"its rank of {rank} is over --max-lora-rank"
        return None if digest in stored else NO_COPY

    def remove(self, digest: str) -> None:
        adapter_file(self._folder, digest).unlink(missing_ok=True)

    def clear_scratch(self) -> None:
        """What an import left when its process died. A folder's lock is unseen on other hosts."""
        for folder in self._folder.glob(f"{_SCRATCH}*"):
            kept = 1 if folder.name.startswith(self._scratch) else _DAY
            with suppress(FileNotFoundError):
                if folder.stat().st_mtime < time.time() - kept and not is_locked(folder):
                    shutil.rmtree(folder, ignore_errors=True)
