"""Usage and audit records on their way to the database: append-only files of JSON lines.

A record's id is its file and offset. Admin stores the offset in the transaction that applies the
records, so none is lost or counted twice. This is a stored format: add only fields with defaults.

A request writes `Started` when it is accepted and `Usage` when it ends, both in one segment. If a
segment's writer has died between the two, the request is charged what its counters say.
"""

import asyncio
import fcntl
import itertools
import logging
import os
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from appliance.access.amounts import NO_PRICES, Amount, Prices
from appliance.access.counters import (
    CACHED,
    COMPLETION,
    COUNTS_PER_CHOICE,
    PROMPT,
    TokenCounters,
    read_counters,
)
from appliance.access.disk_reserve import DiskReserve
from appliance.access.periods import Period
from appliance.access.segment import Segment

log = logging.getLogger(__name__)
_SEGMENT_BYTES = 4 << 20
_SYNC_SECONDS = 1
_COALESCE_SECONDS = 60
_MAX_SEPARATE_AUDITS = 20  # Of one kind, in each `_COALESCE_SECONDS`.


class Usage(Struct, frozen=True, kw_only=True, tag="usage", omit_defaults=True):
    """The tokens that a finished request is charged for one model."""

    time: float
    key_id: str
    tenant: str
    model: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: Decimal = Decimal(0)
    user: str = ""  # The request's own name for its end user.
    aborted: bool = False
    requests: int = 1  # More where a full disk has made the journal add records up.
    first_counter: int | None = None  # That of the `Started` record that this one ends.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def amount(self) -> Amount:
        return Amount(self.total_tokens, self.cost)


class Started(Struct, frozen=True, kw_only=True, tag="started"):
    """A request whose tokens are being counted, with a counter for each of its choices."""

    time: float
    key_id: str
    tenant: str
    model: str
    choices: int
    first_counter: int = 0
    prices: Prices = NO_PRICES
    user: str = ""


class Audit(Struct, frozen=True, kw_only=True, tag="audit"):
    """An entry of the audit log: who did what, and with which outcome."""

    actor: str
    action: str
    port: str
    target: str = ""
    outcome: str = "success"
    detail: str = ""
    actor_name: str = ""
    target_name: str = ""  # Where the target is an id.
    tenant: str = ""  # Whose leads may read the entry.
    time: float = 0
    count: int = 1  # More where similar records were coalesced.


Record = Usage | Started | Audit


class RunningRequest(NamedTuple):
    """A request between `Journal.start` and `Journal.end`."""

    segment: Segment
    first_counter: int
    counters: memoryview  # `FIELDS` numbers for each choice, for the caller to keep current.


class _UsageGroup(NamedTuple):
    """The fields by which pending usage is added up while the disk is full."""

    hour: int
    key_id: str
    tenant: str
    model: str
    aborted: bool


class SegmentContents(NamedTuple):
    """The result of `read_segment`."""

    records: list[Record]
    end_offset: int
    is_closed: bool  # The writer has gone, so no more records can follow.


class Journal:
    """The writer of one process's usage and audit records.

    A record is in the file when `write` returns, and on the disk within a second. On a full disk
    that holds while the disk reserve lasts. After that, records wait in memory for space or for a
    shutdown, and usage is added up by key, model and hour, so that it fits in the space kept for a
    shutdown.
    """

    def __init__(self, folder: Path, shared_memory: Path | None = None) -> None:
        """Counting the tokens of running requests needs a folder in `shared_memory`."""
        self._folder = folder
        self._shared_memory = shared_memory
        self._reserve = DiskReserve(folder / "reserve")
        self._encoder = msgspec.json.Encoder()
        self._current: Segment | None = None
        self._segments: list[Segment] = []  # The current one, and those with running requests.
        self._pending_usage: dict[_UsageGroup, Usage] = {}
        self._pending_audits: list[Audit] = []
        self._is_failing = False
        self._similar_audits: Counter[Audit] = Counter()

    def write(self, record: Usage | Audit) -> None:
        if segment := self._writable_segment():
            self._append(segment, record)
        elif isinstance(record, Audit):
            self._pending_audits.append(record)
        else:
            group = _UsageGroup(
                hour=Period.HOUR.start(record.time),
                key_id=record.key_id,
                tenant=record.tenant,
                model=record.model,
                aborted=record.aborted,
            )
            earlier = self._pending_usage.get(group)
            self._pending_usage[group] = _add_usage(earlier, record) if earlier else record

    def start(self, record: Started) -> RunningRequest | None:
        """Records a request's start, and gives it counters. Returns None if there is no space."""
        counters = self._current.counters if self._current else None
        if counters and not counters.has_capacity(record.choices):
            self._current = None
        if not self._shared_memory:
            return None
        segment = self._writable_segment()
        if segment is None:
            return None
        if segment.counters is None:
            try:
                segment.counters = TokenCounters(
                    segment.path, self._shared_memory, record.choices, self._reserve
                )
            except OSError:
                return None
        first_counter = segment.counters.num_allocated
        segment.num_running += 1
        self._append(segment, replace(record, first_counter=first_counter))
        return RunningRequest(segment, first_counter, segment.counters.allocate(record.choices))

    def end(self, request: RunningRequest, usage: Usage) -> None:
        """Writes a request's usage, which supersedes its counters."""
        request.segment.num_running -= 1
        self._append(request.segment, replace(usage, first_counter=request.first_counter))

    def write_coalesced(self, record: Audit, outcome: str) -> None:
        """Writes an audit record, or only counts it if many similar ones came in this minute.

        The count is written later as one record, so a flood of refused calls cannot fill the disk.
        """
        kind = replace(record, outcome=outcome, target="", detail="", time=0)
        self._similar_audits[kind] += 1
        if self._similar_audits[kind] <= _MAX_SEPARATE_AUDITS:
            self.write(replace(record, outcome=outcome))

    async def run(self) -> None:
        """Syncs the journal each second until it is cancelled, and then writes what is pending."""
        syncing = asyncio.create_task(asyncio.to_thread(self._reserve.refill))
        try:
            for tick in itertools.count(1):
                await asyncio.sleep(_SYNC_SECONDS)
                if tick % (_COALESCE_SECONDS // _SYNC_SECONDS) == 0:
                    self._write_coalesced_counts()
                self._retry_writes()
                if syncing.done():  # A slow disk must not delay the next copy of the counters.
                    syncing = asyncio.create_task(asyncio.to_thread(self._sync, self._rotate()))
        finally:
            self._shut_down()

    def _write_coalesced_counts(self) -> None:
        counts = self._similar_audits
        self._similar_audits = Counter()
        for kind, count in counts.items():
            if count > _MAX_SEPARATE_AUDITS:
                self.write(replace(kind, time=time.time(), count=count - _MAX_SEPARATE_AUDITS))

    def _shut_down(self) -> None:
        self._reserve.allow_shutdown_space()
        self._write_coalesced_counts()
        self._retry_writes()
        _sync_files(self._rotate())
        lost = len(self._pending_usage) + len(self._pending_audits)
        lost += sum(segment.unwritten.count(b"\n") for segment in self._segments)
        if lost:
            log.error("Cannot write the journal: %d usage and audit records are lost", lost)

    def _retry_writes(self) -> None:
        """Writes what the disk has refused, and copies the counters to it."""
        for segment in self._segments:
            self._flush(segment)
            segment.save_counters()
        if self._pending_usage or self._pending_audits:
            self._writable_segment()

    def _rotate(self) -> list[int]:
        """Closes the segments that are complete. Returns descriptors of what needs a sync."""
        current = self._current
        if current and current.size > _SEGMENT_BYTES and not current.unwritten:
            self._current = None
        files = []
        for segment in self._segments[:]:
            files += segment.unsynced_files()
            if segment is not self._current and not segment.num_running and not segment.unwritten:
                segment.close()
                self._segments.remove(segment)
        return files

    def _sync(self, files: list[int]) -> None:
        _sync_files(files)
        self._reserve.refill()

    def _writable_segment(self) -> Segment | None:
        """The current segment, with all pending records in it. None while the disk refuses."""
        if self._current is None:
            try:
                self._current = self._reserve.retry_with_space(
                    lambda: Segment(self._folder, self._reserve)
                )
            except OSError as error:
                self._log_failure(error)
                return None
            self._segments.append(self._current)
        segment = self._current
        if (self._pending_usage or self._pending_audits) and self._flush(segment):
            pending = [*self._pending_usage.values(), *self._pending_audits]
            segment.unwritten += self._encoder.encode_lines(pending)
            self._pending_usage = {}
            self._pending_audits = []
        return segment if self._flush(segment) else None

    def _append(self, segment: Segment, record: Record) -> None:
        segment.unwritten += self._encoder.encode(record) + b"\n"
        self._flush(segment)

    def _flush(self, segment: Segment) -> bool:
        """Returns whether all of the segment is in its file."""
        if not segment.unwritten:
            return True
        try:
            segment.flush()
        except OSError as error:
            self._log_failure(error)
            return False
        self._is_failing = False
        return True

    def _log_failure(self, error: OSError) -> None:
        if not self._is_failing:
            log.error(
                "Cannot write the usage journal, and keeping it in memory: %s", error.strerror
            )
        self._is_failing = True


def _add_usage(first: Usage, second: Usage) -> Usage:
    return replace(
        second,
        cost=first.cost + second.cost,
        user=second.user if second.user == first.user else "",
        requests=first.requests + second.requests,
        prompt_tokens=first.prompt_tokens + second.prompt_tokens,
        cached_tokens=first.cached_tokens + second.cached_tokens,
        completion_tokens=first.completion_tokens + second.completion_tokens,
    )


def _sync_files(files: list[int]) -> None:
    for file in files:
        try:
            os.fsync(file)
        except OSError as error:
            log.error("Cannot sync the usage journal: %s", error.strerror)
        finally:
            os.close(file)


def read_segment(path: Path, offset: int) -> SegmentContents:
    """Reads a segment's complete lines from `offset` on. A damaged line is skipped."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_closed = True
        except BlockingIOError:
            is_closed = False
        file.seek(offset)
        complete_lines, newline, _ = file.read().rpartition(b"\n")
    decode = msgspec.json.Decoder(Record).decode
    records = []
    for line in complete_lines.splitlines():
        try:
            records.append(decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("Skipping a damaged line of %s", path)
    return SegmentContents(records, offset + len(complete_lines) + len(newline), is_closed)


def unfinished_usage(path: Path) -> list[Usage]:
    """The usage of the requests that were running when the segment's writer died."""
    found = read_counters(path)
    if found is None:
        return []
    counters, changed_at = found
    records = read_segment(path, 0).records
    ended = {record.first_counter for record in records if isinstance(record, Usage)}
    usages = []
    for started in records:
        if not isinstance(started, Started) or started.first_counter in ended:
            continue
        first = started.first_counter * COUNTS_PER_CHOICE
        counts = counters[first : first + started.choices * COUNTS_PER_CHOICE]
        prompt_tokens = sum(counts[PROMPT::COUNTS_PER_CHOICE])
        cached_tokens = min(sum(counts[CACHED::COUNTS_PER_CHOICE]), prompt_tokens)
        completion_tokens = sum(counts[COMPLETION::COUNTS_PER_CHOICE])
        usage = Usage(
            time=max(started.time, changed_at),
            key_id=started.key_id,
            tenant=started.tenant,
            model=started.model,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            completion_tokens=completion_tokens,
            cost=started.prices.cost(prompt_tokens, cached_tokens, completion_tokens),
            user=started.user,
            aborted=True,
        )
        if usage.total_tokens:  # Otherwise it was still in the queue.
            usages.append(usage)
    return usages
