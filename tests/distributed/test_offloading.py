"""Prefixes that come back from host memory and from disk give what computing them gives."""

import os
import random
import shutil
import threading

import pytest
import torch

from appliance.config.kv_sharing import OffloadConfig
from appliance.kv_cache.offload import host_pages, host_slots
from appliance.protocol.commands import FlushCache
from appliance.protocol.plan import PageMove
from appliance.protocol.request import Identity
from tests.support.drafters import save_lookalike
from tests.support.engine import ask, counter_value, generate, random_prompt, start_engine
from tests.support.families import save_family
from tests.support.offloading import (
    OTHER,
    SMALL,
    assert_same,
    on_disk,
    page_files,
    reply_to,
)
from tests.support.ranks import start_ranks
from tests.support.weights import perturbed


@pytest.mark.parametrize("family", ["torch-native llama", "gemma2", "mistral", "deepseek v3"])
def test_an_evicted_prefix_comes_back_from_the_host(family, tmp_path):
    save_family(tmp_path, family)
    more = {"returns_routed_experts": family == "deepseek v3"}
    options = {
        "records_routed_experts": more["returns_routed_experts"],
        "kv_dtype": "fp8_e4m3" if "llama" in family else "auto",
    }
    engine = start_engine(tmp_path, offload=OffloadConfig(ratio=4), **SMALL | options)
    first = reply_to(engine, **more)
    reply_to(engine, OTHER)
    assert_same(reply_to(engine, **more), first, 96)
    assert reply_to(engine, identity=Identity("another")).last.cached_tokens == 0
    assert engine.offloader.flush(FlushCache(""))[0] == (107 // 16) + (127 // 16)
    reply_to(engine, OTHER)
    assert reply_to(engine).last.cached_tokens <= 16


@pytest.mark.parametrize("num_pools", [1, 2])
def test_pages_come_back_from_any_slots_across_segments(num_pools, monkeypatch):
    torch.manual_seed(0)
    generator = random.Random(0)
    pools = [torch.randn(3, 2, 31, 16, 1, 4) for _ in range(num_pools)]
    page_bytes = pools[0].nbytes // 31
    monkeypatch.setattr(host_slots, "_SEGMENT_BYTES", 7 * num_pools * page_bytes)
    monkeypatch.setattr(host_pages, "_COPY_BYTES", 5 * page_bytes)
    pages = host_pages.HostPages([(0, pool) for pool in pools], 30)
    pages.resize(30)
    originals = [pool.clone() for pool in pools]
    slots = generator.sample(range(30), 24)
    sources, targets = (generator.sample(range(1, 31), 24) for _ in range(2))
    pages.save([PageMove(slot, (page,)) for slot, page in zip(slots, sources, strict=True)])
    pages.restore([PageMove(slot, (page,)) for slot, page in zip(slots, targets, strict=True)])
    for pool, original in zip(pools, originals, strict=True):
        original[:, :, targets] = original[:, :, sources]
        assert torch.equal(pool, original)


def test_a_host_tier_smaller_than_the_prompt_keeps_its_start(tiny):
    engine = start_engine(tiny, offload=OffloadConfig(ratio=0.34), **SMALL | {"step_tokens": 128})
    first = reply_to(engine)
    engine.scheduler.flush()
    assert_same(reply_to(engine), first, 48)


def test_the_disk_outlasts_the_engine_and_a_damaged_page_is_a_miss(tiny, tmp_path):
    first = reply_to(start_engine(tiny, **on_disk(tmp_path)))
    assert_same(reply_to(start_engine(tiny, **on_disk(tmp_path))), first, 96)
    pages = page_files(tmp_path)  # In the prompt's order.
    assert len(pages) == 6
    assert {page.stat().st_mode & 0o777 for page in pages} == {0o600}
    good = [page.read_bytes() for page in pages]
    flipped = bytearray(good[1])
    flipped[900] ^= 1
    # Another page's bytes, a truncated file, an empty one, and a flipped bit.
    damages = {5: good[4], 3: good[3][:-1], 2: b"", 1: flipped}
    for index, damaged in damages.items():
        pages[index].write_bytes(damaged)
        engine = start_engine(tiny, **on_disk(tmp_path))
        assert_same(reply_to(engine), first, 16 * index)
        counters = engine.metrics.offload_pages
        counts = [counter_value(counters[event]) for event in ("read", "corrupt", "written")]
        assert counts == [index, 1, 1]


def test_the_pages_after_the_first_are_read_side_by_side(tiny, tmp_path, monkeypatch):
    first = reply_to(start_engine(tiny, **on_disk(tmp_path)))
    first_page = page_files(tmp_path)[0].stat().st_ino
    later_pages = threading.Barrier(5, timeout=5)
    readv = os.readv

    def read_together(descriptor, buffers):
        if os.fstat(descriptor).st_ino != first_page:
            later_pages.wait()
        return readv(descriptor, buffers)

    monkeypatch.setattr(os, "readv", read_together)
    assert_same(reply_to(start_engine(tiny, **on_disk(tmp_path))), first, 96)


@pytest.mark.parametrize("policy", ["timeout", "best_effort"])
def test_a_request_does_not_wait_for_a_disk_that_hangs(tiny, tmp_path, monkeypatch, policy):
    engine = start_engine(tiny, **on_disk(tmp_path, policy=policy))
    prompt = random_prompt(200, 0)
    first = reply_to(engine, prompt)
    engine.scheduler.flush()
    engine.offloader.flush(FlushCache(tiers=frozenset(["host"])))
    is_released = threading.Event()
    readv = os.readv
    monkeypatch.setattr(os, "readv", lambda *args: is_released.wait() and readv(*args))
    monkeypatch.setattr("appliance.kv_cache.offload.prefetch_policy._MAX_WAIT_SECONDS", 10**6)
    try:
        (reply,) = generate(engine, [ask(prompt, 8)])
    finally:
        is_released.set()
    assert_same(reply, first, 0)
    assert_same(reply_to(engine, prompt), first, 199)  # It also checks that no pin is left.


def test_pages_on_disk_serve_only_the_same_weights_format_and_tenant(tiny, tmp_path):
    options = on_disk(tmp_path / "cache")
    engine = start_engine(tiny, **options)
    reply_to(engine)
    assert reply_to(engine, identity=Identity("../other")).last.cached_tokens == 0
    overrides = {"json_model_override_args": {"rms_norm_eps": 0.1}}
    others = [
        start_engine(perturbed(tiny, tmp_path / "tuned", 0), **options),
        start_engine(tiny, dtype="bfloat16", **options),
        start_engine(tiny, flags=overrides, **options),
        start_engine(shutil.copytree(tiny, tmp_path / "moved"), **options),
    ]
    assert [reply_to(other).last.cached_tokens for other in others] == [0, 0, 0, 96]
    on_host, from_disk = engine.offloader.flush(FlushCache("../other", tiers=frozenset(["disk"])))
    assert (on_host, from_disk.result(), len(page_files(tmp_path / "cache"))) == (0, 6, 24)


def test_the_disk_keeps_to_its_cap_and_one_that_fails_costs_only_hits(tiny, tmp_path):
    cap = 70_000
    engine = start_engine(tiny, **SMALL | on_disk(tmp_path, cap))
    for seed in range(4):
        last = random_prompt(100, seed)
        reply_to(engine, last)
        num_bytes = sum(page.stat().st_size for page in page_files(tmp_path))
        assert 0 < num_bytes <= cap
        assert engine.offloader.disk.num_bytes == num_bytes
    assert reply_to(start_engine(tiny, **on_disk(tmp_path, cap)), last).last.cached_tokens == 96
    shutil.rmtree(tmp_path / "pages")
    (tmp_path / "pages").touch()
    assert len(reply_to(engine, OTHER).tokens) == 8


def test_one_file_has_all_ranks_shards_and_the_draft_models_kv(tiny, tmp_path):
    draft = save_lookalike(tiny, tmp_path / "draft", noise=0.03)
    replies = []
    for _ in range(2):
        with start_ranks(
            {"tp_size": 2}, tiny, "STANDALONE", draft, **on_disk(tmp_path / "cache")
        ) as engine:
            replies.append(reply_to(engine))
    assert_same(replies[1], replies[0], 96)
    assert replies[1].accepted == replies[0].accepted > 0
