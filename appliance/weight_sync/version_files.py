"""The files that keep every weight version until admin has stored it in the database."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

from appliance.config.errors import first_line
from appliance.config.private_files import sync, write_private
from appliance.protocol.weights import Version

log = logging.getLogger(__name__)


class VersionFiles:
    """The version that was committed last, and a backlog of those that it has replaced.

    A version enters the backlog only after its commit, so the backlog never holds a failed update.
    Replicas share the files. Both are stored formats: a `Version` as JSON.
    """

    def __init__(self, folder: Path, origin: str) -> None:
        self.latest_file = folder / f"{origin}.json"
        self._backlog_folder = folder / f"{origin}.backlog"
        self._latest: Version | None = None
        self._backlog = {version.id: version for version in self._read_backlog()}

    def versions(self) -> list[Version]:
        """The backlog, oldest first, and then the latest version."""
        latest = self._latest  # Read first: a commit moves it to the backlog.
        return [*self._backlog.copy().values(), *([latest] if latest else [])]

    def read_latest(self) -> Version:
        self._latest = msgspec.json.decode(self.latest_file.read_bytes(), type=Version)
        return self._latest

    def keep_latest(self) -> None:
        """Copies the latest version to the backlog. Call this before `replace_latest`."""
        if version := self._latest:
            _write(self._backlog_file(version.id), version)
            self._backlog[version.id] = version

    def replace_latest(self, version: Version) -> None:
        _write(self.latest_file, version)
        self._latest = version

    def forget(self, ids: Iterable[str]) -> None:
        """Takes versions that are in the database out of the backlog."""
        for version_id in ids:
            if self._backlog.pop(version_id, None):
                self._backlog_file(version_id).unlink(missing_ok=True)

    def _backlog_file(self, version_id: str) -> Path:
        return self._backlog_folder / f"{version_id}.json"

    def _read_backlog(self) -> list[Version]:
        versions = []
        for path in self._backlog_folder.glob("*.json"):
            try:
                versions.append(msgspec.json.decode(path.read_bytes(), type=Version))
            except FileNotFoundError:  # Another replica has just forgotten it.
                continue
            except (OSError, ValueError) as error:
                log.error("Skipping the weight version in %s: %s", path, first_line(error))
        return sorted(versions, key=lambda version: version.created_at)


def _write(path: Path, version: Version) -> None:
    """Syncs the file and its folder, so that the version outlasts a power cut too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_private(path, msgspec.json.encode(version).decode())
    sync(path.parent)
