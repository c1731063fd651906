"""Finished responses and chat completions on their way to the database.

Each is a JSON file of a `SavedResponse`. A frontend writes the file, and whoever has stored the
response removes it. This is a stored format: add only fields with defaults.
"""

import logging
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError
from msgspec.json import decode, encode

from appliance.config.private_files import sync
from appliance.protocol.responses import SavedResponse

log = logging.getLogger(__name__)
_LEFTOVER_SECONDS = 3600


class ResponseSpool:
    """A folder of finished responses that the database has yet to store."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, saved: SavedResponse) -> None:
        """Writes a response atomically, and returns once it is on the disk."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        temporary = self._folder / f"{saved.id}.{secrets.token_hex(4)}.draft"
        try:
            with temporary.open("wb") as file:
                file.write(encode(saved))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._file(saved.id))
        finally:
            temporary.unlink(missing_ok=True)
        sync(self._folder)

    def read(self, response_id: str) -> SavedResponse | None:
        """The spooled response, if there is one. A damaged file is renamed and skipped."""
        file = self._file(response_id)
        try:
            return decode(file.read_bytes(), type=SavedResponse)
        except FileNotFoundError:
            return None
        except DecodeError:
            log.error("Setting aside the damaged response %s", file)
            file.replace(file.with_suffix(".damaged"))
            return None

    def contains(self, response_id: str) -> bool:
        return self._file(response_id).exists()

    def remove(self, response_id: str) -> None:
        self._file(response_id).unlink(missing_ok=True)

    def response_ids(self) -> list[str]:
        return [file.stem for file in self._folder.glob("*.json")]

    def mark_running(self, response_id: str) -> None:
        """Records that a background response is alive, while the database cannot be told so."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / f"{response_id}.running").touch()

    def was_running(self, response_id: str, within_seconds: float) -> bool:
        """Whether `mark_running` was called for the response that recently."""
        return _age_seconds(self._folder / f"{response_id}.running") < within_seconds

    def sweep(self) -> None:
        """Removes old running markers, and the temporary files of writers that died."""
        for file in (*self._folder.glob("*.running"), *self._folder.glob("*.draft")):
            if _age_seconds(file) > _LEFTOVER_SECONDS:
                file.unlink(missing_ok=True)

    def _file(self, response_id: str) -> Path:
        return self._folder / f"{response_id}.json"


def _age_seconds(file: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime
    return float("inf")
