"""The journal through a writer's death and a full disk, down to the ledger."""

import asyncio
import os
import shutil
import time
from contextlib import suppress

import pytest

from admin.workers.ingest import Ingester
from appliance.access import counters, disk_reserve, journal
from appliance.access.counters import COMPLETION, COUNTS_PER_CHOICE, PROMPT
from appliance.access.journal import Journal, Started, Usage
from tests.support.disks import fill, small_disk
from tests.support.ledger import charged

OWNER = {"key_id": "k", "tenant": "t", "model": "m"}


@pytest.fixture
def memory(tmp_path):
    (tmp_path / "memory").mkdir()
    return tmp_path / "memory"


def started(choices):
    return Started(time=time.time(), **OWNER, choices=choices)


def start(writer, prompt, *completions):
    """Starts a request with a choice for each count of completion tokens."""
    request = writer.start(started(len(completions)))
    request.counters[PROMPT] = prompt
    for number, tokens in enumerate(completions):
        request.counters[number * COUNTS_PER_CHOICE + COMPLETION] = tokens
    return request


def usage(prompt, completion):
    return Usage(
        time=time.time(),
        **OWNER,
        prompt_tokens=prompt,
        cached_tokens=0,
        completion_tokens=completion,
    )


def run_for(writer, seconds):
    async def run():
        with suppress(TimeoutError):
            await asyncio.wait_for(writer.run(), seconds)

    asyncio.run(run())


def kill(writer):
    """Ends a writer as SIGKILL does: its files are closed, and nothing more is written."""
    for segment in writer._segments:
        os.close(segment._file)


def test_a_dead_writers_requests_are_charged_once(database, tmp_path, memory, monkeypatch):
    folder = tmp_path / "journal"
    writer, ingester = Journal(folder, memory), Ingester(database, folder)
    writer.end(start(writer, 10, 9), usage(10, 7))  # A stop string has cut it back.
    start(writer, 100, 20, 30)
    start(writer, 0, 0)  # Still in the queue.
    ingester.ingest()
    assert charged(database) == (1, 10, 7)
    kill(writer)

    def crash(*_, **__):
        raise KeyboardInterrupt

    for target in "sqlmodel.Session.merge", "pathlib.Path.unlink":  # Before the commit, and after.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(target, crash)
            ingester.ingest()
    ingester.ingest()
    assert charged(database) == (2, 110, 57)
    assert [path.name for path in (*folder.iterdir(), *memory.iterdir())] == ["lock"]


def test_without_shared_memory_the_last_copy_counts(database, tmp_path, memory, monkeypatch):
    monkeypatch.setattr(journal, "_SYNC_SECONDS", 0.01)
    writer = Journal(tmp_path, memory)
    monkeypatch.setattr(writer, "_shut_down", lambda: None)
    running, ending = start(writer, 5, 40), start(writer, 100, 1)
    run_for(writer, 0.1)
    running.counters[COMPLETION] = 45
    writer.end(ending, usage(100, 2))  # The copy still shows it running.
    kill(writer)
    shutil.rmtree(memory)
    Ingester(database, tmp_path).ingest()
    assert charged(database) == (2, 105, 42)


def test_a_segment_stays_open_until_its_last_request_ends(database, tmp_path, memory, monkeypatch):
    monkeypatch.setattr(counters, "_DEFAULT_CAPACITY", 2)
    writer, ingester = Journal(tmp_path, memory), Ingester(database, tmp_path)
    slow = start(writer, 100, 1)
    for _ in range(5):
        writer.end(start(writer, 1, 1, 1, 1), usage(1, 3))
    for expected, segments in ((5, 5, 15), 2), ((6, 105, 65), 1):
        run_for(writer, 0.01)
        ingester.ingest()
        assert charged(database) == expected
        assert len([*tmp_path.glob("*.jsonl")]) == len([*memory.iterdir()]) == segments
        if segments == 2:
            writer.end(slow, usage(100, 50))


@pytest.mark.parametrize(("requests", "end"), [(300, "kill"), (300, "stop"), (5000, "stop")])
def test_a_full_disk_loses_no_usage(database, tmp_path, memory, monkeypatch, caplog, requests, end):
    """The records of 5,000 requests are three times what the disk reserve holds."""
    monkeypatch.setattr(disk_reserve, "RESERVE_BYTES", 512 << 10)
    monkeypatch.setattr(disk_reserve, "SHUTDOWN_BYTES", 64 << 10)
    with small_disk(tmp_path / "disk", 8 << 20) as disk:
        run_for(Journal(disk), 0.01)  # An earlier start has made the reserve.
        writer = Journal(disk, memory)
        for number in range(requests):
            if number < 2000:  # Whatever filled the disk goes on trying.
                filler = fill(disk)
            if request := writer.start(started(1)):
                writer.end(request, usage(3, 2))
            else:
                writer.write(usage(3, 2))
        if end == "stop":
            run_for(writer, 0.01)
        kill(writer)
        filler.unlink()
        Ingester(database, disk).ingest()
        assert charged(database) == (requests, 3 * requests, 2 * requests)
        assert ("keeping it in memory" in caplog.text) == (requests > 300)
        run_for(Journal(disk), 0.01)
        assert (disk / "reserve").stat().st_blocks * 512 == disk_reserve.RESERVE_BYTES
