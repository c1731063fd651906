"""API keys, and the file of their hashes, which frontends read without the database."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

import msgspec

from appliance.access.accounts import Account


class Scope(StrEnum):
    """A group of routes that a key may call. `ADMIN` covers all the others."""

    INFERENCE = "inference"
    ADAPTERS = "adapters"
    WEIGHTS = "weights"
    METRICS = "metrics"
    TENANT = "tenant"
    MEMBER = "member"  # Only a person's session has it.
    ADMIN = "admin"


class Key(Account, frozen=True, kw_only=True, omit_defaults=True):
    """An API key as admin publishes it: its identity, limits and hashed secrets."""

    tenant: str
    tenant_account: Account | None = None  # A private tenant has none.
    scopes: frozenset[Scope]
    # The hash of each valid secret, and when that expires. A revoked key has none.
    digests: dict[str, float | None] = {}
    expires_at: float | None = None
    weight: float = 1.0
    owner: str | None = None  # The id of the person whose own key or session this is.
    owner_name: str = ""
    is_session: bool = False  # Its secrets are in the cookies of a person who has signed in.
    memberships: dict[str, str] = {}  # Of a session: its owner's role in each of their tenants.

    @property
    def subject(self) -> str:
        return "this key"

    @property
    def accounts(self) -> tuple[Account, ...]:
        """Those whose limits a request must fit: the key's, and its tenant's."""
        return (self, self.tenant_account) if self.tenant_account else (self,)

    def allows(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes


# Whoever --no-auth or --trusted-network lets in.
ANONYMOUS = Key(
    id="anonymous", number=0, name="anonymous", tenant="anonymous", scopes=frozenset([Scope.ADMIN])
)


def new_secret() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def prefix(secret: str) -> str:
    """The start of a generated secret, which is stored to tell keys apart."""
    return secret[:9]


def digest(secret: str) -> str:
    """The hash of a secret. A lookup by hash takes a time that reveals nothing of it."""
    return hashlib.sha256(secret.encode()).hexdigest()


def publish_all(path: Path, keys: Iterable[Key]) -> None:
    """Replaces the key file atomically."""
    temporary = path.with_suffix(".draft")
    # The first line tells readers that this is another file, even if it gets an old one's inode.
    temporary.write_bytes(f"{secrets.token_hex(16)}\n".encode() + _encode_lines(keys))
    temporary.replace(path)


def publish_changes(path: Path, keys: Iterable[Key]) -> None:
    """Appends changed keys to the key file. A key's last line wins."""
    with path.open("ab") as file:
        file.write(_encode_lines(keys))


def _encode_lines(keys: Iterable[Key]) -> bytes:
    return msgspec.json.Encoder().encode_lines(keys)


class KeyRing:
    """A reader of the key file.

    Each lookup first checks the file, so a change holds from the moment that it is written.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)  # Which spares each lookup a conversion.
        self._decode = msgspec.json.Decoder(Key).decode_lines
        self._file_state: tuple[int, int, int] | None = None
        self._header = b""
        self._offset = 0
        self._by_id: dict[str, Key] = {}
        self._by_digest: dict[str, Key] = {}
        self._tenants: dict[str, Account] = {}  # By id.

    @property
    def is_loaded(self) -> bool:
        """Whether admin has published the keys yet."""
        self._refresh()
        return self._file_state is not None

    @property
    def file_token(self) -> str:
        """The file's random first line, which only this appliance's processes can know."""
        self._refresh()
        return self._header.decode().strip()

    def find(self, secret: str, now: float, *, is_session: bool = False) -> Key | None:
        """The key that a secret belongs to, unless the key or the secret has expired.

        A session's secret never passes for an API key, nor the reverse.
        """
        self._refresh()
        hashed = digest(secret)
        key = self._by_digest.get(hashed)
        if key is None or key.is_session != is_session:
            return None
        for expires_at in key.expires_at, key.digests[hashed]:
            if expires_at and expires_at <= now:
                return None
        return key

    def find_unrevoked(self, secret: str) -> Key | None:
        """The key or session that a secret belongs to, even if it has expired."""
        self._refresh()
        return self._by_digest.get(digest(secret))

    def current(self, key_id: str) -> Key | None:
        """The latest state of a key, or None once it has been revoked."""
        self._refresh()
        return ANONYMOUS if key_id == ANONYMOUS.id else self._by_id.get(key_id)

    def account(self, account_id: str) -> Account | None:
        """The latest state of a key's or a tenant's account."""
        return self.current(account_id) or self._tenants.get(account_id)

    def _refresh(self) -> None:
        """Reads what was appended to the file, or all of it if it was replaced."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return
        file_state = status.st_ino, status.st_size, status.st_mtime_ns
        if file_state == self._file_state:
            return
        with open(self._path, "rb") as file:
            header = file.readline()
            if header != self._header:
                self._header = header
                self._offset = len(header)
                self._by_id = {}
                self._by_digest = {}
                self._tenants = {}
            file.seek(self._offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        for key in self._decode(complete_lines):
            if earlier := self._by_id.pop(key.id, None):
                for hashed in earlier.digests:
                    self._by_digest.pop(hashed, None)
            if key.tenant_account:
                self._tenants[key.tenant_account.id] = key.tenant_account
            if key.digests:
                self._by_id[key.id] = key
                self._by_digest.update(dict.fromkeys(key.digests, key))
        self._offset += len(complete_lines) + len(newline)
        self._file_state = file_state
