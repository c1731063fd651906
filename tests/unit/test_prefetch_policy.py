"""A request waits for the disk only while that is faster than computing."""

from types import SimpleNamespace

import pytest

from appliance.kv_cache.offload.prefetch_policy import PrefetchPolicy

PAGE_SECONDS = 0.001  # What prefill takes for 16 tokens.


@pytest.fixture
def clock():
    return SimpleNamespace(now=100.0)


def after_prefills(clock, name="timeout"):
    """A policy that has seen overlapping steps: three prefills, and small steps between them."""
    policy = PrefetchPolicy(name, lambda: clock.now)
    planned_at = clock.now
    for num_tokens, seconds in [(1600, 100 * PAGE_SECONDS), (0, 0.5), (3, 0.5)] * 3:
        clock.now += seconds
        policy.record_step(planned_at, num_tokens)
    return policy


def pages_waited_for(policy, clock, seconds_per_page, num_pages=2000):
    is_over = policy.start_wait()
    for num_read in range(num_pages):
        clock.now += seconds_per_page
        if is_over():
            return num_read
        policy.record_page_read()
    return num_pages


def test_a_disk_that_is_faster_than_prefill_is_waited_for(clock):
    assert pages_waited_for(after_prefills(clock), clock, 0.9 * PAGE_SECONDS) == 2000


@pytest.mark.parametrize("slowdown", [1.1, 5, 1000])
def test_a_slower_disk_costs_at_most_its_head_start(clock, slowdown):
    policy = after_prefills(clock)
    for _ in range(2):  # The pages of an earlier wait earn the next one nothing.
        num_read = pages_waited_for(policy, clock, slowdown * PAGE_SECONDS)
        assert num_read * (slowdown - 1) * PAGE_SECONDS <= 0.02 + 8 * PAGE_SECONDS


@pytest.mark.parametrize(
    ("name", "num_pages"), [("timeout", 0), ("wait_complete", 9), ("best_effort", 0)]
)
def test_only_wait_complete_waits_for_a_slow_disk_and_then_ten_seconds(clock, name, num_pages):
    assert pages_waited_for(after_prefills(clock, name), clock, 1) == num_pages


def test_best_effort_does_not_wait_even_for_a_fast_disk(clock):
    assert after_prefills(clock, "best_effort").start_wait()()


def test_before_any_prefill_is_timed_the_disk_is_waited_for(clock):
    assert pages_waited_for(PrefetchPolicy("timeout", lambda: clock.now), clock, 1) == 9
