"""The choice of the pace from a curve of step times."""

import random

import numpy as np
import pytest

from appliance.engine.pace import Pace, choose_pace

# Milliseconds by tokens, in the shapes that models of these kinds have on an H100.
DENSE_8B = {64: 5.8, 128: 6.3, 256: 8.5, 512: 13, 1024: 24, 4096: 97, 8192: 196}
DENSE_SMALL = {64: 1.0, 512: 2.3, 4096: 11, 8192: 23}
DENSE_4_BITS = {64: 3.3, 512: 16, 4096: 102, 8192: 204}
DENSE_HUGE = {64: 50, 256: 66, 512: 112, 8192: 1680}
MOE = {64: 13, 256: 15, 512: 17, 1024: 22, 2048: 33, 4096: 56, 8192: 104}
MOE_HUGE = {tokens: 4 * milliseconds for tokens, milliseconds in MOE.items()}


def seconds_of(curve, tokens):
    return float(np.interp(tokens, list(curve), list(curve.values()))) / 1e3


def pace_of(curve, max_tokens=8192):
    return choose_pace(lambda tokens: seconds_of(curve, tokens), 64, max_tokens)


@pytest.mark.parametrize(
    ("curve", "tokens"),
    [
        (DENSE_8B, 512),
        (DENSE_SMALL, 4096),
        (DENSE_4_BITS, 1024),
        (DENSE_HUGE, 384),
        (MOE, 2048),
        (MOE_HUGE, 1024),
    ],
)
def test_the_pace_and_its_time(curve, tokens):
    assert pace_of(curve) == Pace(tokens, seconds_of(curve, tokens))


@pytest.mark.parametrize("curve", [DENSE_8B, DENSE_4_BITS, DENSE_HUGE, MOE])
def test_noise_of_two_percent_does_not_change_the_pace(curve):
    rng = random.Random(0)

    def noisy_seconds(tokens):
        return seconds_of(curve, tokens) * rng.uniform(1, 1.02)

    paces = {choose_pace(noisy_seconds, 64, 8192).tokens for _ in range(200)}
    assert paces == {pace_of(curve).tokens}


def test_no_step_is_timed_after_one_that_is_too_slow():
    timed = []
    choose_pace(lambda tokens: timed.append(tokens) or seconds_of(DENSE_8B, tokens), 64, 8192)
    assert timed == [64, 512, 1024, 2048]


@pytest.mark.parametrize(("max_tokens", "tokens"), [(3000, 3000), (500, 384), (384, 0), (27, 0)])
def test_the_pace_is_within_the_largest_step(max_tokens, tokens):
    assert pace_of(DENSE_SMALL, max_tokens).tokens == tokens


@pytest.mark.parametrize(("capacity", "tokens"), [(1500, 1024), (400, 384), (100, 0), (0, 0)])
def test_the_pace_is_a_step_that_the_engine_can_hold(capacity, tokens):
    def step_seconds(size):
        return seconds_of(MOE, size) if size <= capacity else None

    assert choose_pace(step_seconds, 64, 8192).tokens == tokens


@pytest.mark.parametrize(("curve", "tokens"), [(DENSE_8B, 2816), (DENSE_HUGE, 1536), (MOE, 8192)])
def test_a_bursts_steps_stay_short_unless_that_leaves_them_under_four_paces(curve, tokens):
    assert pace_of(curve).burst_tokens == tokens


def test_a_pace_that_was_given_limits_no_burst():
    assert Pace(512).burst_tokens == 0
