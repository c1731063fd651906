"""The keys as admin publishes them: a file of hashes, read without admin or its database."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance.access.periods import Period


class Scope(StrEnum):
    INFERENCE = "inference"
    ADAPTERS = "adapters"
    WEIGHTS = "weights"
    METRICS = "metrics"
    ADMIN = "admin"


class Key(Struct, frozen=True, omit_defaults=True):
    id: str
    number: int  # Its row in the quota table.
    name: str
    tenant: str
    scopes: frozenset[Scope]
    # The hash of each secret that opens it, and until when. Revoking leaves none.
    digests: dict[str, float | None] = {}
    models: frozenset[str] | None = None
    expires_at: float | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    token_budget: int | None = None
    budget_period: Period = Period.LIFE
    weight: float = 1.0
    # The database's (start, tokens) for each period, from which the quota table starts counting.
    spent: dict[Period, tuple[int, int]] = {}
    epoch: str = ""  # Changes when the database is restored.

    def allows(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes


# Whoever --no-auth or --trusted-network lets in.
ANONYMOUS = Key("anonymous", 0, "anonymous", "anonymous", frozenset([Scope.ADMIN]))


def new_secret() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def prefix(secret: str) -> str:
    """Of a secret that we made, this much is kept to tell keys apart."""
    return secret[:9]


def digest(secret: str) -> str:
    """A look-up by hash takes a time that says nothing about the secret."""
    return hashlib.sha256(secret.encode()).hexdigest()


def publish_all(path: Path, keys: Iterable[Key]) -> None:
    draft = path.with_suffix(".draft")
    # The first line tells readers that this is another file, even if it gets an old one's inode.
    draft.write_bytes(f"{secrets.token_hex(8)}\n".encode() + _lines(keys))
    draft.replace(path)


def publish_changes(path: Path, keys: Iterable[Key]) -> None:
    with path.open("ab") as file:
        file.write(_lines(keys))


def _lines(keys: Iterable[Key]) -> bytes:
    return msgspec.json.Encoder().encode_lines(keys)


class KeyRing:
    """Each look-up first checks the file, so a change holds from the moment that it is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decode = msgspec.json.Decoder(Key).decode_lines
        self._seen: tuple[int, int, int] | None = None
        self._header = b""
        self._offset = 0
        self._by_id: dict[str, Key] = {}
        self._by_digest: dict[str, Key] = {}

    @property
    def is_loaded(self) -> bool:
        self._refresh()
        return self._seen is not None

    def find(self, secret: str, now: float) -> Key | None:
        self._refresh()
        key = self._by_digest.get(hashed := digest(secret))
        if key is None or any(end and end <= now for end in (key.expires_at, key.digests[hashed])):
            return None
        return key

    def knows(self, secret: str) -> bool:
        """Whether the secret is of a key that has not been revoked. It may have expired."""
        self._refresh()
        return digest(secret) in self._by_digest

    def current(self, key_id: str) -> Key | None:
        """None once it has been revoked."""
        self._refresh()
        return ANONYMOUS if key_id == ANONYMOUS.id else self._by_id.get(key_id)

    def _refresh(self) -> None:
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return
        if (state := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._seen:
            return
        with self._path.open("rb") as file:
            if (header := file.readline()) != self._header:
                self._header, self._offset = header, len(header)
                self._by_id, self._by_digest = {}, {}
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        for key in self._decode(whole_lines):
            if earlier := self._by_id.pop(key.id, None):
                for hashed in earlier.digests:
                    self._by_digest.pop(hashed, None)
            if key.digests:
                self._by_id[key.id] = key
                self._by_digest.update(dict.fromkeys(key.digests, key))
        self._offset += len(whole_lines) + len(newline)
        self._seen = state
