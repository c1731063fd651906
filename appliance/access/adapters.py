"""The adapters as admin publishes them: a file, read without admin or its database."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct


class Listing(Struct, frozen=True, array_like=True):
    digest: str
    source: str
    created_at: float
    unavailable_reason: str | None = None  # Why this appliance cannot serve it.


def publish(path: Path, listings: Mapping[str, Listing]) -> None:
    draft = path.with_suffix(".draft")
    # The first line tells readers that this is another file, even if it gets an old one's inode.
    draft.write_bytes(secrets.token_hex(8).encode() + b"\n" + msgspec.json.encode(listings))
    draft.replace(path)


class AdapterCatalog:
    """Each look-up first checks the file, so a change holds from the moment that it is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decode = msgspec.json.Decoder(dict[str, Listing]).decode
        self._seen: tuple[bytes, dict[str, Listing]] = b"", {}

    @property
    def listings(self) -> Mapping[str, Listing]:
        """By name."""
        if not os.path.exists(self._path):
            return {}
        with self._path.open("rb") as file:
            if (header := file.readline()) != self._seen[0]:
                self._seen = header, self._decode(file.read())
        return self._seen[1]
