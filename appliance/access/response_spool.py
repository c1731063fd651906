"""Finished responses on their way to the database: a JSON file of a `SavedResponse` for each.

A frontend writes the file, and whoever has stored the response removes it. This is a stored
format: add only fields with defaults.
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
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, saved: SavedResponse) -> None:
        """When it returns, the whole response is on the disk."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        draft = self._folder / f"{saved.id}.{secrets.token_hex(4)}.draft"
        try:
            with draft.open("wb") as file:
                file.write(encode(saved))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._file(saved.id))
        finally:
            draft.unlink(missing_ok=True)
        sync(self._folder)

    def read(self, name: str) -> SavedResponse | None:
        file = self._file(name)
        try:
            return decode(file.read_bytes(), type=SavedResponse)
        except FileNotFoundError:
            return None
        except DecodeError:
            log.error("Setting aside the damaged response %s", file)
            file.replace(file.with_suffix(".damaged"))
            return None

    def contains(self, name: str) -> bool:
        return self._file(name).exists()

    def remove(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return [file.stem for file in self._folder.glob("*.json")]

    def mark_running(self, name: str) -> None:
        """Shows that a background response lives, while the database cannot be told so."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / f"{name}.running").touch()

    def was_running(self, name: str, within_seconds: float) -> bool:
        return _age(self._folder / f"{name}.running") < within_seconds

    def sweep(self) -> None:
        """Removes old marks, and the drafts of writers that died."""
        for file in (*self._folder.glob("*.running"), *self._folder.glob("*.draft")):
            if _age(file) > _LEFTOVER_SECONDS:
                file.unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.json"


def _age(file: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime
    return float("inf")
