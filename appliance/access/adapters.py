"""The adapter catalog: a file that admin writes, and frontends read without the database."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct


class Listing(Struct, frozen=True, array_like=True):
    """The catalog's entry for one adapter: the version that is served."""

    digest: str
    source: str
    created_at: float
    unavailable_reason: str | None = None  # Why this appliance cannot serve it.


def publish(path: Path, listings: Mapping[str, Listing]) -> None:
    """Replaces the catalog file atomically."""
    temporary = path.with_suffix(".draft")
    # The first line tells readers that this is another file, even if it gets an old one's inode.
    temporary.write_bytes(secrets.token_hex(8).encode() + b"\n" + msgspec.json.encode(listings))
    temporary.replace(path)


class AdapterCatalog:
    """A reader of the catalog file.

    Each lookup first checks the file, so a change holds from the moment that it is written.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decode = msgspec.json.Decoder(dict[str, Listing]).decode
        self._cached: tuple[bytes, dict[str, Listing]] = b"", {}  # A header, and its listings.

    @property
    def listings(self) -> Mapping[str, Listing]:
        """The current listings, by adapter name."""
        if not os.path.exists(self._path):
            return {}
        cached_header, listings = self._cached
        with self._path.open("rb") as file:
            header = file.readline()
            if header != cached_header:
                listings = self._decode(file.read())
                self._cached = header, listings
        return listings
