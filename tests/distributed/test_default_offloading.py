"""The host tier that no flag asked for: when it is on, what it saves, and the memory it takes."""

import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from appliance.config.engine import UpdateConfig
from appliance.config.errors import StartError
from appliance.config.kv_sharing import OffloadConfig
from appliance.config.model_settings import inherited_settings
from appliance.config.process_configs import engine_config
from appliance.config.settings import Settings
from appliance.config.sources import read_settings
from appliance.engine.pool_sizes import num_host_pages
from appliance.frontend.startup.model import read_model
from appliance.kv_cache.offload import host_slots
from appliance.kv_cache.offload.host_table import HostTable
from appliance.kv_cache.offload.resizer import HostTierResizer
from appliance.protocol.commands import FlushCache
from appliance.protocol.request import Identity
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.offloading import AUTOMATIC, OTHER, PROMPT, SMALL, assert_same
from tests.support.ranks import start_ranks
from tests.support.server import wait_for
from tests.support.updater import Updater
from tests.support.weights import perturbed

GIB = 1 << 30


@pytest.fixture
def host(monkeypatch):
    """Lets the CPU pass for a GPU, on a host whose free memory the test sets."""
    host = SimpleNamespace(free_bytes=64 * GIB)
    monkeypatch.setattr("appliance.engine.memory_plan.has_own_memory", lambda device: True)
    monkeypatch.setattr(
        "appliance.engine.kv_sharing.free_and_total_on_host", lambda: (host.free_bytes, 0)
    )
    monkeypatch.setattr(host_slots, "_SEGMENT_BYTES", 1)  # One page each.
    return host


@pytest.fixture
def by_hand(monkeypatch):
    """The resizer has no thread, and `turn` does its work."""
    monkeypatch.setattr(HostTierResizer, "start", lambda self: None)


def reply_to(engine, prompt, **fields):
    (reply,) = generate(engine, [ask(prompt, 8) | fields])
    engine.loop.drain()
    return reply


def turn(engine, prompt=PROMPT, **fields):
    while engine.offloader.resizer.adjust():
        pass
    return reply_to(engine, prompt, **fields)


def test_flags_decide_whether_the_default_is_asked_for(tiny):
    model, _ = read_model(str(tiny), Settings())

    def offload_of(line):
        return engine_config(read_settings(line.split(), {})[0], model).offload

    assert offload_of("") == OffloadConfig(ratio=2, is_automatic=True)
    assert offload_of("--hicache-ratio 4") == AUTOMATIC
    for line in "--enable-hierarchical-cache", "--disaggregation-mode prefill":
        assert not offload_of(line).is_automatic
    for line in (
        "--disable-hierarchical-cache",
        "--enable-hierarchical-cache false",
        "--disable-radix-cache",
        "--tp 2 --nnodes 2 --dist-init-addr node:5000",
    ):
        assert offload_of(line) is None
    assert engine_config(Settings(**inherited_settings(Settings())), model).offload is None


def test_the_default_takes_half_of_the_free_memory_at_most_and_none_if_that_is_too_little():
    sizes = [num_host_pages(AUTOMATIC, 100, 10, free) for free in (10**6, 5000, 2500, 2400, -1)]
    assert sizes == [400, 250, 125, 0, 0]


def test_the_cpu_has_no_default_tier(tiny):
    engine = start_engine(tiny, offload=AUTOMATIC, **SMALL)
    assert (engine.offloader, engine.info.host_tokens) == (None, 0)


def test_prompts_that_do_not_recur_and_a_roomy_device_take_no_memory(tiny, host, monkeypatch):
    starts = []
    monkeypatch.setattr(HostTierResizer, "start", lambda self: starts.append(self))
    full = start_engine(tiny, offload=AUTOMATIC, **SMALL)
    for seed in range(3):
        reply_to(full, random_prompt(100, seed))
    reply_to(full, random_prompt(100, 0), identity=Identity("another"))
    roomy = start_engine(tiny, offload=AUTOMATIC)
    for _ in range(2):
        reply_to(roomy, PROMPT)
    assert not starts
    reply_to(full, random_prompt(100, 1))
    assert starts
    assert full.offloader.store.table.num_slots == roomy.offloader.store.table.num_slots == 0


def test_sessions_that_evict_each_other_come_back_for_their_tenant_alone(tiny, host, by_hand):
    engine = start_engine(tiny, offload=AUTOMATIC, **SMALL)
    first = turn(engine)
    turn(engine, OTHER)
    assert turn(engine).last.cached_tokens <= 16
    turn(engine, OTHER)
    assert_same(turn(engine), first, 96)
    assert turn(engine, identity=Identity("another")).last.cached_tokens == 0
    assert engine.offloader.store.table.num_slots < engine.info.host_tokens // 16
    engine.offloader.flush(FlushCache())
    engine.scheduler.flush()
    assert_same(turn(engine), first, 0)


def test_pages_of_earlier_weights_are_not_restored(tiny, tmp_path, host, by_hand):
    tuned = perturbed(tiny, tmp_path / "tuned", 0)
    updates = UpdateConfig(folder=str(tmp_path / "versions"))
    engine = start_engine(tiny, offload=AUTOMATIC, updates=updates, **SMALL)
    turn(engine)
    turn(engine)
    assert len(engine.offloader.store.table) == 6
    Updater(engine).load(tuned)
    assert_same(turn(engine), reply_to(start_engine(tuned), PROMPT), 0)


def test_the_tier_gives_memory_back_and_takes_it_again(tiny, host, by_hand):
    engine = start_engine(tiny, offload=AUTOMATIC, **SMALL)
    store, resizer = engine.offloader.store, engine.offloader.resizer
    first = turn(engine)
    turn(engine)
    num_slots = store.table.num_slots
    host.free_bytes = 20 * GIB  # Too little to grow into, and enough to stay.
    assert not resizer.adjust()
    host.free_bytes = 15 * GIB
    engine.scheduler.flush()
    assert_same(turn(engine), first, 0)
    assert store.table.num_slots == 0
    with pytest.raises(IndexError):
        store.pages.view(0)
    host.free_bytes = 64 * GIB
    turn(engine)
    assert store.table.num_slots == num_slots
    engine.scheduler.flush()
    store.resize(4)
    assert_same(reply_to(engine, PROMPT), first, 64)


def test_a_limit_on_pinned_memory_only_ends_the_growth(tiny, host, by_hand, monkeypatch):
    segment = host_slots._Segment
    attempts = []

    def only_five(rows, **options):
        attempts.append(rows)
        if len(attempts) > 5:
            raise StartError("cannot pin")
        return segment(rows, **options)

    monkeypatch.setattr(host_slots, "_Segment", only_five)
    engine = start_engine(tiny, offload=AUTOMATIC, **SMALL | {"step_tokens": 128})
    first = turn(engine)
    turn(engine)
    engine.scheduler.flush()
    assert_same(turn(engine), first, 64)  # It grows by four at a time.
    assert len(attempts) == 6


def test_a_slot_is_given_up_only_once_nobody_has_it_pinned():
    table = HostTable(4)
    entries = [table.reserve(bytes([index]), Identity(), 1) for index in range(3)]
    for entry in entries:
        table.publish(entry)
    table.unpin(entries[:2])
    shrinking = threading.Thread(target=table.resize, args=[1], daemon=True)
    shrinking.start()
    wait_for(lambda: len(table) == 1)
    shrinking.join(0.05)
    assert shrinking.is_alive()
    table.unpin(entries[2:])
    shrinking.join(10)
    assert not shrinking.is_alive()
    assert table.reserve(b"new", Identity(), 1).slot == 0
    assert table.reserve(b"more", Identity(), 1) is None


def pass_for_a_gpu():
    patch("appliance.engine.memory_plan.has_own_memory", return_value=True).start()


@pytest.mark.long
def test_replies_stay_the_same_while_the_thread_resizes_two_ranks(tiny, host, monkeypatch):
    monkeypatch.setattr("appliance.kv_cache.offload.resizer._POLL_SECONDS", 0.001)
    with start_ranks(
        {"tp_size": 2}, tiny, in_workers=pass_for_a_gpu, offload=AUTOMATIC, **SMALL
    ) as engine:
        table = engine.offloader.store.table
        prompts = PROMPT, OTHER
        expected = [reply_to(engine, prompt) for prompt in prompts]

        def num_cached_tokens():
            replies = generate(engine, [ask(prompt, 8) for prompt in prompts])
            for reply, first in zip(replies, expected, strict=True):
                assert_same(reply, first, reply.last.cached_tokens)
            return [reply.last.cached_tokens for reply in replies]

        for _ in range(3):
            host.free_bytes = 64 * GIB
            wait_for(lambda: num_cached_tokens() == [96, 112])
            host.free_bytes = 0
            wait_for(lambda: max(num_cached_tokens()) <= 32 and not table.num_slots)
