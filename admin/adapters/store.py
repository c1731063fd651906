"""The adapter store: a folder with one converted file for each content digest."""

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
_SCRATCH_PREFIX = ".import-"
_DAY = 86400
_LORA_DISABLED = "the model is an encoder, or the appliance has --max-loras-per-batch 0"


class StagedAdapter(NamedTuple):
    """A checked and converted adapter that is not in the store yet."""

    file: Path
    digest: str
    rank: int
    size: int


class AdapterStore:
    """The folder of stored adapters, which the appliances of a fleet share."""

    def __init__(self, folder: Path, config: ImportConfig, owner: str = "") -> None:
        """`owner` tells our scratch folders from those of other appliances."""
        shapes = str(adaptable_modules(config.model.spec))
        self.base = hashlib.sha256(shapes.encode()).hexdigest()[:16]
        self._folder = folder
        self._config = config
        self._preparing: dict[str, Path] = {}
        self._scratch_prefix = f"{_SCRATCH_PREFIX}{owner}"
        folder.mkdir(exist_ok=True)

    @contextmanager
    def prepare(
        self, source: str | Uploads, roots: ImportRoots, dtype: str = "float32", label: str = ""
    ) -> Iterator[StagedAdapter]:
        """Fetches, checks and converts an adapter, which is deleted after the block unless kept.

        `label` is what `bytes_received` finds it by.
        """
        if not self._config.max_rank:
            raise AdapterError(_LORA_DISABLED)
        with (
            tempfile.TemporaryDirectory(prefix=self._scratch_prefix, dir=self._folder) as name,
            locked(Path(name)),
        ):
            scratch = Path(name)
            file = scratch / "copy"
            fetcher = AdapterFetcher(scratch, self._config.max_bytes)
            self._preparing[label] = scratch
            try:
                if isinstance(source, str):
                    fetcher.from_source(source, roots)
                else:
                    fetcher.from_uploads(source)
                size = convert(scratch, file, self._config, dtype)
            finally:
                self._preparing.pop(label, None)
            with file.open("rb") as copy:
                os.fsync(copy.fileno())
                digest = hashlib.file_digest(copy, "sha256").hexdigest()
            yield StagedAdapter(file=file, digest=digest, rank=size.rank, size=size.size)

    def bytes_received(self, label: str) -> int | None:
        """The bytes fetched so far for an adapter that is being prepared."""
        with suppress(KeyError, OSError):
            files = self._preparing[label].rglob("*")
            return sum(f.stat().st_size for f in files if f.is_file() and f.name != "copy")
        return None

    def keep(self, staged: StagedAdapter) -> None:
        """Moves a staged adapter into the store, durably."""
        staged.file.replace(adapter_file(self._folder, staged.digest))
        with locked(self._folder) as folder:
            os.fsync(folder)

    def digests(self) -> set[str]:
        """The digests of all stored adapters."""
        names = (name.rpartition(".") for name in os.listdir(self._folder))
        return {digest for digest, _, suffix in names if suffix == "safetensors"}

    def unavailable_reason(
        self, digest: str, base: str, rank: int, stored: Container[str]
    ) -> str | None:
        """Why this appliance cannot serve a version that is on record."""
        if not self._config.max_rank:
            return _LORA_DISABLED
        if base != self.base:
            return "it was registered for a base model of another shape"
        if rank > self._config.max_rank:
            return f"its rank of {rank} is over --max-lora-rank"
        return None if digest in stored else NO_COPY

    def remove(self, digest: str) -> None:
        adapter_file(self._folder, digest).unlink(missing_ok=True)

    def clear_scratch(self) -> None:
        """Removes the scratch folders of imports whose process died.

        A folder's lock is unseen on other hosts, so another appliance's folder is left for a day.
        """
        for folder in self._folder.glob(f"{_SCRATCH_PREFIX}*"):
            min_age_seconds = 1 if folder.name.startswith(self._scratch_prefix) else _DAY
            with suppress(FileNotFoundError):
                if folder.stat().st_mtime < time.time() - min_age_seconds and not is_locked(folder):
                    shutil.rmtree(folder, ignore_errors=True)
