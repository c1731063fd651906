"""The timing of steps, on a clock that models a core which other processes share."""

from functools import partial

import pytest

from appliance.engine.calibration import time_each

SLICE = 0.004


class Core:
    def __init__(self, others):
        self.others, self.used, self.calls = others, 0.0, 0

    def work(self, seconds):
        self.used += seconds
        self.calls += 1

    def clock(self):
        return self.used + self.used // SLICE * SLICE * self.others


@pytest.mark.parametrize("others", [1, 2, 3])
def test_a_busy_host_does_not_make_drafts_seem_dear(others):
    for step in range(5, 100):
        core, one = Core(others), step * 1e-4
        works = [partial(core.work, one), partial(core.work, 1.1 * one)]
        plain, drafted = time_each(works, 2, core.clock)
        assert drafted / plain < 1.6, one


def test_a_quiet_host_gives_true_times_and_a_first_calls_compiling_does_not_count():
    core, times = Core(0), iter([5.0, 0.5])
    works = [lambda: core.work(next(times)), partial(core.work, 1.0)]
    assert time_each(works, 2, core.clock) == [0.5, 1.0]
    assert core.calls == 4  # Long steps are not repeated within a turn.
    assert time_each([partial(core.work, 0.001)], 2, core.clock) == [pytest.approx(0.001)]
