"""Prefill chunks are small beside a few decodes, and fill the step otherwise."""

import pytest

from tests.support.rig import Rig, request


def next_step_tokens(decodes, prompts, length, pace=16, **options):
    """Returns the tokens of the first step after `prompts` of this `length` join `decodes`."""
    rig = Rig(pages=2000, slots=16, step_tokens=100, pace=pace, **options)
    for index in range(decodes):
        rig.scheduler.add(request(index, [1], 50))
    rig.step()
    for index in range(prompts):
        rig.scheduler.add(request(50 + index, [2] * length))
    rig.step()
    return sum(rig.plans[-1].query_lens)


@pytest.mark.parametrize(
    ("decodes", "prompts", "length", "tokens"),
    [(2, 126, 20, 16), (0, 2, 200, 100), (2, 127, 20, 100), (1, 1, 4096, 16), (1, 1, 4097, 100)],
    ids=["paced", "nobody decodes", "many requests", "256 steps", "a longer backlog"],
)
def test_a_steps_tokens(decodes, prompts, length, tokens):
    assert next_step_tokens(decodes, prompts, length) == tokens


@pytest.mark.parametrize(
    ("decodes", "prompts", "length", "tokens"),
    [(2, 126, 20, 16), (0, 2, 200, 100), (2, 127, 20, 64), (1, 1, 4097, 64)],
    ids=["paced", "nobody decodes", "many requests", "a long backlog"],
)
def test_a_burst_is_limited_only_beside_decodes(decodes, prompts, length, tokens):
    assert next_step_tokens(decodes, prompts, length, burst_tokens=64) == tokens


@pytest.mark.parametrize("pace", [0, 400])
def test_no_pace_passes_the_chunk_size(pace):
    assert next_step_tokens(2, 2, 200, pace) == 100


@pytest.mark.parametrize(
    ("pace", "prompts", "length", "tokens"),
    [(384, 63, 1024, 384), (256, 63, 1024, 256), (2048, 255, 1024, 8192), (2048, 1, 4096, 2048)],
)
def test_64_streams_are_paced_and_a_burst_of_256_is_not_whatever_the_pace(
    pace, prompts, length, tokens
):
    rig = Rig(pages=2000, slots=512, step_tokens=8192, pace=pace)
    rig.scheduler.add(request(0, [1], 50))
    rig.step()
    for index in range(prompts):
        rig.scheduler.add(request(1 + index, [index] * length))
    assert rig.scheduler.plan().num_tokens == tokens
