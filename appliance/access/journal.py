"""Usage and audit records on their way to the database: append-only files of JSON lines.

A record's id is its file and offset. Admin stores the offset in the transaction that applies the
records, so none is lost or counted twice. This is a stored format: add only fields with defaults.
"""

import asyncio
import fcntl
import logging
import os
import secrets
import time
from collections import Counter
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct
from msgspec.structs import replace

log = logging.getLogger(__name__)
_SEGMENT_BYTES = 4 << 20
_SYNC_SECONDS = 1
_FOLD_SECONDS = 60
_UNFOLDED = 20


class Usage(Struct, frozen=True, tag="usage"):
    time: float
    key_id: str
    tenant: str
    model: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    aborted: bool = False


class Audit(Struct, frozen=True, tag="audit"):
    actor: str
    action: str
    port: str
    target: str = ""
    outcome: str = "success"
    detail: str = ""
    actor_name: str = ""
    time: float = 0
    count: int = 1


Record = Usage | Audit


class Journal:
    """A record is in the file when `write` returns, and on the disk within a second."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._encode = msgspec.json.Encoder().encode
        self._file: int | None = None
        self._size = 0
        self._unwritten = bytearray()  # What a full disk refused. It is tried again.
        self._unsynced = False
        self._alike: Counter[Audit] = Counter()

    def write(self, record: Record) -> None:
        was_stuck = bool(self._unwritten)
        self._unwritten += self._encode(record) + b"\n"
        self._flush(quietly=was_stuck)

    def write_folded(self, record: Audit, outcome: str) -> None:
        """Past a few a minute, like records share one record, so a flood cannot fill the disk."""
        kind = replace(record, outcome=outcome, target="", detail="", time=0)
        self._alike[kind] += 1
        if self._alike[kind] <= _UNFOLDED:
            self.write(replace(record, outcome=outcome))

    async def run(self) -> NoReturn:
        try:
            while True:
                for _ in range(_FOLD_SECONDS // _SYNC_SECONDS):
                    await asyncio.sleep(_SYNC_SECONDS)
                    await self._sync()
                self._fold()
        finally:
            self._fold()
            self._flush(quietly=True)
            if lost := self._unwritten.count(b"\n"):
                log.error("Cannot write the journal: %d usage and audit records are lost", lost)

    def _fold(self) -> None:
        alike, self._alike = self._alike, Counter()
        for kind, count in alike.items():
            if count > _UNFOLDED:
                self.write(replace(kind, time=time.time(), count=count - _UNFOLDED))

    async def _sync(self) -> None:
        self._flush()
        file = self._file
        if file is None or not self._unsynced:
            return
        self._unsynced = False
        if self._size > _SEGMENT_BYTES and not self._unwritten:
            self._file = None
        try:
            await asyncio.to_thread(os.fsync, file)
        except OSError as error:
            log.error("Cannot sync the usage journal: %s", error.strerror)
        if file != self._file:
            os.close(file)

    def _flush(self, quietly: bool = False) -> None:
        try:
            while self._unwritten:
                if self._file is None:
                    self._file, self._size = self._open_segment(), 0
                written = os.write(self._file, self._unwritten)
                del self._unwritten[:written]
                self._size += written
                self._unsynced = True
        except OSError as error:
            if not quietly:
                log.error(
                    "Cannot write the usage journal, and keeping it in memory: %s", error.strerror
                )

    def _open_segment(self) -> int:
        """Its lock tells admin that it may still grow."""
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / f"{time.time_ns()}-{secrets.token_hex(4)}.draft"
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".jsonl"))
        except OSError:
            os.close(file)
            draft.unlink()
            raise
        return file


def read_segment(path: Path, offset: int) -> tuple[list[Record], int, bool]:
    """Records from `offset` on, the offset after them, and whether no more can follow."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_closed = True
        except BlockingIOError:
            is_closed = False
        file.seek(offset)
        whole_lines, newline, _ = file.read().rpartition(b"\n")
    decode, records = msgspec.json.Decoder(Record).decode, []
    for line in whole_lines.splitlines():
        try:
            records.append(decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("Skipping a damaged line of %s", path)
    return records, offset + len(whole_lines) + len(newline), is_closed
