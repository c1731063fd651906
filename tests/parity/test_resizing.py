"""Pools that shrink and grow under running requests, as they do when models share a device."""

import pytest

from appliance.protocol.output import FinishReason
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    generate_while_resizing,
    random_prompt,
    start_engine,
)
from tests.support.hybrids import add_mtp, save_hybrid
from tests.support.models import Reference

OPTIONS = {"max_total_tokens": 2048, "min_request_tokens": 128, "step_tokens": 32, "slots": 4}


def resizable(folder, *args, **options):
    engine = start_engine(folder, *args, **OPTIONS | options)
    assert engine.pools.is_resizable
    return engine


def requests():
    return [ask(random_prompt(20 + 17 * seed, seed), 30) for seed in range(3)]


@pytest.mark.parametrize(
    ("name", "algorithm"), [("lfm3", None), ("qwen4", None), ("qwen3.5", "NEXTN")]
)
def test_replies_are_the_references_through_any_resizing(name, algorithm, tmp_path):
    reference = save_hybrid(tmp_path, name)
    if algorithm:
        add_mtp(tmp_path, reference.model)
    engine = resizable(tmp_path, algorithm, depth=2)
    replies = generate_while_resizing(engine, requests(), [0.001, 2.5])
    assert any(reply.last.preemptions for reply in replies)
    assert_equal_to_reference(reference, requests(), replies)


def test_the_pools_take_what_they_are_given_and_the_limits_follow(endless):
    engine = resizable(endless)
    first_bytes = engine.pools.num_bytes
    for share, num_tokens, max_length in (0.25, 512, 512), (0.001, 128, 128), (2, 4096, 2048):
        (reply,) = generate_while_resizing(
            engine, requests()[:1], [share * first_bytes / engine.pools.num_bytes]
        )
        assert_equal_to_reference(Reference(endless), requests()[:1], [reply])
        info = engine.info
        assert (info.max_total_tokens, info.max_request_tokens) == (num_tokens, max_length)
        assert engine.runner.kv_pool[:, :, 1:].nbytes == info.kv_bytes
        assert engine.pools.scaling.bytes_for(num_tokens) == info.kv_bytes


def test_a_request_ends_at_a_smaller_pools_limit_and_one_past_it_fails(endless):
    engine = resizable(endless)
    short, long = generate_while_resizing(
        engine, [ask(random_prompt(100, 0), 500), ask(random_prompt(300, 1), 500)], [0.001]
    )
    assert (len(short.tokens), short.last.finish) == (28, FinishReason.LENGTH)
    assert long.last.finish is FinishReason.ERROR
    assert "room for only 128 tokens" in long.last.error
    (late,) = generate(engine, [ask(random_prompt(120, 2), 500)])
    assert len(late.tokens) == 8
