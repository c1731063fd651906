"""The catalog of models, adapters and aliases. Admin writes it, and frontends read it."""

import os
import secrets
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance.access.amounts import Prices
from appliance.protocol.supervisor_status import DEFAULT_MODEL

_HEADER_BYTES = 17  # Hexadecimal digits, and a newline.


class Listing(Struct, frozen=True, array_like=True):
    """The catalog's entry for one adapter: the version that is served."""

    digest: str
    source: str
    created_at: float
    unavailable_reason: str | None = None  # Why this appliance cannot serve it.
    base: str = DEFAULT_MODEL  # Or an added model's name.


class AddedModel(Struct, frozen=True, array_like=True):
    """The catalog's entry for a model that this appliance serves beside the default one."""

    deployment: str
    created_at: float


class Alias(Struct, frozen=True, array_like=True):
    """The catalog's entry for one alias."""

    model: str  # `DEFAULT_MODEL`, or the name of an added model or of an adapter.
    created_at: float


class Contents(Struct, frozen=True, array_like=True):
    """The catalog at one moment, by name. One file holds all, so that no alias lacks its model."""

    listings: dict[str, Listing] = {}
    aliases: dict[str, Alias] = {}
    models: dict[str, AddedModel] = {}
    has_several: bool = False  # Some model has been added, if only for other appliances.
    prices: dict[str, Prices] = {}  # Of each base model that has any. Its adapters cost the same.

    def deployment_of(self, base: str) -> str:
        """Empty for a model that has gone."""
        if base == DEFAULT_MODEL:
            return DEFAULT_MODEL
        model = self.models.get(base)
        return model.deployment if model else ""


def publish(path: Path, contents: Contents) -> None:
    """Replaces the catalog file atomically."""
    temporary = path.with_suffix(".draft")
    # The first line tells readers that this is another file, even if it gets an old one's inode.
    temporary.write_bytes(
        secrets.token_hex(_HEADER_BYTES // 2).encode() + b"\n" + msgspec.json.encode(contents)
    )
    temporary.replace(path)


class Catalog:
    """A reader of the catalog file.

    Each lookup first checks the file, so a change holds from the moment that it is written.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._decode = msgspec.json.Decoder(Contents).decode
        self._cached = b"", Contents()  # A header, and what follows it.

    def read(self) -> Contents:
        try:
            file = os.open(self._path, os.O_RDONLY)  # Unbuffered, since each request comes here.
        except FileNotFoundError:
            return Contents()
        try:
            cached_header, contents = self._cached
            header = os.read(file, _HEADER_BYTES)
            if header != cached_header:
                with open(file, "rb", closefd=False) as rest:
                    contents = self._decode(rest.read())
                self._cached = header, contents
        finally:
            os.close(file)
        return contents
