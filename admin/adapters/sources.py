"""Fetches an adapter's two files into a scratch folder: from a folder, a zip or the Hub."""

import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from admin.adapters.convert import PICKLE, WEIGHTS
from admin.adapters.peft_config import CONFIG, AdapterError
from admin.import_roots import HubId, ImportRoots, hub_errors
from admin.zips import opened_zip
from appliance.config.errors import first_line

_MAX_CONFIG_BYTES = 1 << 20
_MAX_MEMBERS = 10_000
Uploads = Sequence[tuple[str, IO[bytes]]]


class AdapterFetcher:
    """A fetcher of one adapter's config and weights, which limits the size of each."""

    def __init__(self, scratch: Path, max_bytes: int) -> None:
        self._scratch = scratch
        self._max_bytes = max_bytes

    def from_source(self, source: str, roots: ImportRoots) -> None:
        """Fetches from a Hub id, or from a folder or zip under an import root."""
        location = roots.find("source", source)
        if isinstance(location, HubId):
            self._from_hub(location)
            return
        try:
            if location.is_file():
                with location.open("rb") as file:
                    self._from_zip(file)
                return
            present = [name for name in (CONFIG, WEIGHTS, PICKLE) if (location / name).is_file()]
            for name in _required_files(present, repr(source)):
                with roots.confine("source", location / name).open("rb") as file:
                    self._copy(name, file)
        except PermissionError:
            raise AdapterError(f"the server's user may not read {source!r}") from None

    def from_uploads(self, uploads: Uploads) -> None:
        """Takes the two files, or one zip of them.

        Files are told apart by their suffixes, since browsers number the names of copies.
        """
        by_suffix = {".json": CONFIG, ".safetensors": WEIGHTS, ".bin": PICKLE, ".pt": PICKLE}
        if len(uploads) == 1:
            name, file = uploads[0]
            if Path(name).suffix.lower() not in by_suffix:
                self._from_zip(file)
                return
        files = {Path(name).name: file for name, file in uploads}
        for suffix, name in by_suffix.items():
            matching = [file for given, file in uploads if given.lower().endswith(suffix)]
            if len(matching) == 1:
                files.setdefault(name, matching[0])
        for name in _required_files(list(files), "the upload"):
            self._copy(name, files[name])

    def _from_zip(self, file: IO[bytes]) -> None:
        try:
            with opened_zip(file) as archive:
                members = _adapter_members(archive)
                present = [path.name for path in members]
                for name in _required_files(present, "the zip"):
                    member = next(info for path, info in members.items() if path.name == name)
                    self._check_size(name, member.file_size)
                    with archive.open(member) as content:
                        self._copy(name, content)
        except zipfile.BadZipFile as error:
            raise AdapterError(f"the zip cannot be read: {first_line(error)[:120]}") from None

    def _from_hub(self, hub_id: HubId) -> None:
        from huggingface_hub import hf_hub_download, is_offline_mode

        from appliance.models.files.hub import look_up

        if is_offline_mode():
            self._from_hub_cache(hub_id)
            return
        sizes = {}
        revision = hub_id.revision
        with hub_errors("source", hub_id):
            for name in CONFIG, WEIGHTS, PICKLE:
                if name == PICKLE and WEIGHTS in sizes:
                    break
                if found := look_up(hub_id.repository, hub_id.folder + name, revision):
                    sizes[name] = found.size or 0
                    # Both files come from one commit, though the branch may move meanwhile.
                    revision = found.commit_hash or revision
            for name in _required_files(list(sizes), hub_id.repository):
                self._check_size(name, sizes[name])
                path = hf_hub_download(
                    hub_id.repository,
                    hub_id.folder + name,
                    revision=revision,
                    local_dir=self._scratch / "hub",
                )
                shutil.move(str(path), self._scratch / name)

    def _from_hub_cache(self, hub_id: HubId) -> None:
        from appliance.models.files.hub import open_snapshot

        with hub_errors("source", hub_id):
            snapshot = open_snapshot(hub_id.repository, hub_id.revision, [hub_id.folder + CONFIG])
        folder = snapshot.folder / hub_id.folder
        present = [name for name in (CONFIG, WEIGHTS, PICKLE) if (folder / name).is_file()]
        for name in _required_files(present, f"the cached copy of {hub_id.repository}"):
            with (folder / name).open("rb") as file:
                self._copy(name, file)

    def _copy(self, name: str, content: IO[bytes]) -> None:
        with (self._scratch / name).open("wb") as copy:
            while chunk := content.read(1 << 20):
                self._check_size(name, copy.tell() + len(chunk))
                copy.write(chunk)

    def _check_size(self, name: str, size: int) -> None:
        if name == CONFIG and size > _MAX_CONFIG_BYTES:
            raise AdapterError(f"{name} is larger than the limit of {_MAX_CONFIG_BYTES:,} bytes")
        if size > self._max_bytes:
            raise AdapterError(
                f"{name} is larger than the limit of {self._max_bytes:,} bytes: "
                "start with a higher --max-adapter-bytes"
            )


def _required_files(present: list[str], where: str) -> tuple[str, str]:
    """The names of the config and of the weights, which must both be `present`."""
    weights = PICKLE if PICKLE in present and WEIGHTS not in present else WEIGHTS
    if missing := [name for name in (CONFIG, weights) if name not in present]:
        raise AdapterError(f"{where} has no {missing[0]}: give what PEFT's save_pretrained wrote")
    return CONFIG, weights


def _adapter_members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    """The files beside the topmost config. A trainer's folder has checkpoints below it."""
    if len(archive.infolist()) > _MAX_MEMBERS:
        raise AdapterError(f"the zip has more than {_MAX_MEMBERS:,} files")
    members = {PurePosixPath(i.filename.replace("\\", "/")): i for i in archive.infolist()}
    for path in members:
        has_drive_letter = str(path)[1:3] == ":/"
        if path.is_absolute() or ".." in path.parts or has_drive_letter:
            raise AdapterError(f"the zip's {str(path)[:200]!r} escapes its folder")
    folders = [p.parent for p in members if p.name == CONFIG and "__MACOSX" not in p.parts]
    folders.sort(key=lambda folder: len(folder.parts))
    if len(folders) > 1 and len(folders[0].parts) == len(folders[1].parts):
        first, second = (repr(str(folder)[:80]) for folder in folders[:2])
        raise AdapterError(f"the zip holds adapters in both {first} and {second}: send one")
    return {path: info for path, info in members.items() if path.parent in folders[:1]}
