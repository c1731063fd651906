"""Where, in what order and within what limits a frontend prepares requests."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.config.frontend import TextConfig
from appliance.frontend.inputs import json_budget, limits
from appliance.frontend.inputs.json_budget import JsonBudget
from appliance.frontend.inputs.thread_pools import FairThreadPool, PreprocessingPool
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.web.errors import ApiError

LARGE = 1 << 20


def request_of(tenant, has_disconnected=False):
    async def is_disconnected():
        return has_disconnected

    state = SimpleNamespace(caller=SimpleNamespace(tenant=tenant))
    return SimpleNamespace(state=state, is_disconnected=is_disconnected)


def beside_a_flood(calls):
    """The results of (tenant, size) calls, while 50 large ones of `flood` are stuck."""

    async def run():
        preprocessing, release = PreprocessingPool(), threading.Event()
        flood = [preprocessing.run(request_of("flood"), LARGE, release.wait) for _ in range(50)]
        stuck = asyncio.gather(*flood)
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(30):
                return [
                    await preprocessing.run(request_of(tenant), size, threading.current_thread)
                    for tenant, size in calls
                ]
        finally:
            release.set()
            await stuck

    return asyncio.run(run())


def test_a_page_of_text_neither_blocks_the_loop_nor_waits_for_large_bodies():
    line, page = beside_a_flood([("flood", 200), ("flood", 6000)])
    assert line is threading.current_thread() is not page


def test_a_large_body_does_not_wait_for_another_tenants():
    (thread,) = beside_a_flood([("other", LARGE)])
    assert thread is not threading.current_thread()


def test_a_newcomer_goes_before_the_backlogs_of_tenants_that_fill_every_thread():
    async def run():
        pool, started, permits = FairThreadPool("test"), [], threading.Semaphore(0)

        def submit(tenant):
            return pool.run(tenant, lambda: (started.append(tenant), permits.acquire()))

        async def until_started(count):
            while len(started) < count:  # noqa: ASYNC110 (threads tell the loop nothing)
                await asyncio.sleep(0.001)

        calls = asyncio.gather(*map(submit, "abc" * 20), submit("newcomer"))
        try:
            await until_started(6)
            permits.release()
            await until_started(7)
            return started[6]
        finally:
            permits.release(61)
            await calls

    assert asyncio.run(run()) == "newcomer"


def test_work_is_skipped_for_a_caller_who_left_and_a_cancelled_one_keeps_its_slot():
    async def run():
        preprocessing, release, done = PreprocessingPool(), threading.Event(), []

        def submit(work, has_disconnected=False):
            return asyncio.create_task(
                preprocessing.run(request_of("a", has_disconnected), LARGE, work)
            )

        running = [submit(release.wait), submit(release.wait)]
        left = submit(lambda: done.append("left"), has_disconnected=True)
        waiting = submit(lambda: done.append(release.is_set()))
        await asyncio.sleep(0)
        for task in running:
            task.cancel()
        await asyncio.sleep(0.05)
        release.set()
        await waiting
        return left.exception().status, done

    assert asyncio.run(run()) == (499, [True])


TEXTS = st.text('\\",:[{a', max_size=9)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def emptied(value):
    """Its JSON, with every string left out."""
    if isinstance(value, dict):
        return "{" + ",".join(f":{emptied(item)}" for item in value.values()) + "}"
    return "[" + ",".join(map(emptied, value)) + "]" if isinstance(value, list) else ""


@given(value=VALUES, chunk=st.integers(1, 7))
def test_no_character_in_a_string_is_counted_wherever_a_chunk_ends(value, chunk):
    text = json.dumps(value, separators=(",", ":")).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_budget, "_CHUNK_BYTES", chunk)
        assert b"".join(json_budget._outside_strings(text)).decode() == emptied(value)


def test_the_json_limits_are_exact_and_grow_with_the_body_limit():
    ids = b"[" + b"1," * (limits.MAX_JSON_VALUES - 1) + b"1]"
    lists = b"[" + b"[]," * (limits.MAX_JSON_NODES - 2) + b"[]]"
    for text, words in (ids, "more values"), (lists, "more objects"):
        JsonBudget().charge(text)
        with pytest.raises(ValueError, match=words):
            JsonBudget().charge(b"[0," + text + b"]")
        JsonBudget(32 << 20).charge(b"[0," + text + b"]")


@pytest.fixture(scope="module")
def encoder(tiny):
    return TextEncoder(TextConfig(str(tiny), chat_template="{{ messages[0].content }}"))


@pytest.mark.parametrize("start", ["", "<|start|>"])
def test_a_text_past_a_limit_is_never_tokenized_whole(encoder, monkeypatch, start):
    sizes = []

    def watched(tokenizer):
        def encode(texts, **options):
            sizes.append(sum(map(len, texts)))
            return tokenizer.encode_batch_fast(texts, **options)

        return SimpleNamespace(encode_batch_fast=encode)

    monkeypatch.setattr(encoder, "_plain", watched(encoder._plain))
    monkeypatch.setattr(encoder, "_backend", watched(encoder._backend))
    monkeypatch.setattr(encoder, "max_tokens", 50_000)
    for text, words in ("7" * 15_000_000, "characters"), ("7" * 4_000_000, "tokens"):
        for encode in (
            lambda text: encoder.encode([text]),
            lambda text: encoder.encode_segments("input", ["a"], text, None),
            lambda text: encoder.encode_chat([{"role": "user", "content": text}], [], {}),
        ):
            sizes.clear()
            with pytest.raises(ApiError, match=f"more {words} than the limit"):
                encode(start + text)
            assert sum(sizes) < 2 * encoder.max_tokens


def test_the_start_of_a_long_text_has_the_tokens_of_the_whole(encoder):
    text = "The quick brown fox, and 東京. " * 6000
    start = encoder.leading(text, 20_000)
    assert len(start) < len(text)
    assert encoder.encode([start])[0][:20_001] == encoder.encode([text])[0][:20_001]


def test_the_tokens_of_all_texts_have_a_limit(encoder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CALL_TOKENS", 100)
    assert len(encoder.encode(["7" * 10] * 10, add_special=False)) == 10
    with pytest.raises(ApiError, match="more tokens in all than the limit of 100"):
        encoder.encode(["7" * 10] * 11, add_special=False)
