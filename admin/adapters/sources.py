"""Brings an adapter's two files into a scratch folder: from a folder, a zip or the Hub."""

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
    def __init__(self, scratch: Path, max_bytes: int) -> None:
        self._scratch = scratch
        self._max_bytes = max_bytes

    def from_source(self, source: str, roots: ImportRoots) -> None:
        place = roots.find("source", source)
        if isinstance(place, HubId):
            self._from_hub(place)
            return
        try:
            if place.is_file():
                with place.open("rb") as file:
                    self._from_zip(file)
                return
            present = [name for name in (CONFIG, WEIGHTS, PICKLE) if (place / name).is_file()]
            for name in _needed(present, repr(source)):
                with roots.confine("source", place / name).open("rb") as file:
                    self._keep(name, file)
        except PermissionError:
            raise AdapterError(f"the server's user may not read {source!r}") from None

    def from_uploads(self, uploads: Uploads) -> None:
        """Files are told apart by their endings, since browsers number the names of copies."""
        kinds = {".json": CONFIG, ".safetensors": WEIGHTS, ".bin": PICKLE, ".pt": PICKLE}
        if len(uploads) == 1 and Path(uploads[0][0]).suffix.lower() not in kinds:
            self._from_zip(uploads[0][1])
            return
        files = {Path(name).name: file for name, file in uploads}
        for ending, name in kinds.items():
            alike = [file for given, file in uploads if given.lower().endswith(ending)]
            if len(alike) == 1:
                files.setdefault(name, alike[0])
        for name in _needed(list(files), "the upload"):
            self._keep(name, files[name])

    def _from_zip(self, file: IO[bytes]) -> None:
        try:
            with opened_zip(file) as archive:
                members = _members(archive)
                present = [path.name for path in members]
                for name in _needed(present, "the zip"):
                    member = next(info for path, info in members.items() if path.name == name)
                    self._check_size(name, member.file_size)
                    with archive.open(member) as content:
                        self._keep(name, content)
        except zipfile.BadZipFile as error:
            raise AdapterError(f"the zip cannot be read: {first_line(error)[:120]}") from None

    def _from_hub(self, place: HubId) -> None:
        from huggingface_hub import hf_hub_download, is_offline_mode

        from appliance.models.files.hub import look_up

        if is_offline_mode():
            self._from_hub_cache(place)
            return
        sizes, revision = {}, place.revision
        with hub_errors("source", place):
            for name in CONFIG, WEIGHTS, PICKLE:
                if name == PICKLE and WEIGHTS in sizes:
                    break
                if found := look_up(place.repository, place.folder + name, revision):
                    # Both files from one commit, though the branch may move meanwhile.
                    sizes[name], revision = found.size or 0, found.commit_hash or revision
            for name in _needed(list(sizes), place.repository):
                self._check_size(name, sizes[name])
                path = hf_hub_download(
                    place.repository,
                    place.folder + name,
                    revision=revision,
                    local_dir=self._scratch / "hub",
                )
                shutil.move(str(path), self._scratch / name)

    def _from_hub_cache(self, place: HubId) -> None:
        from appliance.models.files.hub import open_snapshot

        with hub_errors("source", place):
            snapshot = open_snapshot(place.repository, place.revision, [place.folder + CONFIG])
        folder = snapshot.folder / place.folder
        present = [name for name in (CONFIG, WEIGHTS, PICKLE) if (folder / name).is_file()]
        for name in _needed(present, f"the cached copy of {place.repository}"):
            with (folder / name).open("rb") as file:
                self._keep(name, file)

    def _keep(self, name: str, content: IO[bytes]) -> None:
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


def _needed(present: list[str], where: str) -> tuple[str, str]:
    weights = PICKLE if PICKLE in present and WEIGHTS not in present else WEIGHTS
    if missing := [name for name in (CONFIG, weights) if name not in present]:
        raise AdapterError(f"{where} has no {missing[0]}: give what PEFT's save_pretrained wrote")
    return CONFIG, weights


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    """The files beside the topmost config. A trainer's folder has checkpoints below it."""
    if len(archive.infolist()) > _MAX_MEMBERS:
        raise AdapterError(f"the zip has more than {_MAX_MEMBERS:,} files")
    members = {PurePosixPath(i.filename.replace("\\", "/")): i for i in archive.infolist()}
    for path in members:
        if path.is_absolute() or ".." in path.parts or str(path)[1:3] == ":/":
            raise AdapterError(f"the zip's {str(path)[:200]!r} escapes its folder")
    homes = [p.parent for p in members if p.name == CONFIG and "__MACOSX" not in p.parts]
    homes.sort(key=lambda home: len(home.parts))
    if len(homes) > 1 and len(homes[0].parts) == len(homes[1].parts):
        first, second = (repr(str(home)[:80]) for home in homes[:2])
        raise AdapterError(f"the zip holds adapters in both {first} and {second}: send one")
    return {path: info for path, info in members.items() if path.parent in homes[:1]}
