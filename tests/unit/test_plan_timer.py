"""A plan waits for late requests, and the device does not wait for the plan."""

import pytest

from appliance.engine.plan_timer import PlanTimer
from appliance.protocol.plan import Plan


def decodes(num_rows):
    return Plan(slots=[0] * num_rows, num_decode_rows=num_rows)


def simulate(steps, launch_ms=1):
    """Runs steps of (plan, milliseconds) two deep.

    Returns how long before its start each was planned, and the device's idle time, in ms.
    """
    timer = PlanTimer()
    now = idle = 0
    ends, leads = [], []
    for index, (plan, milliseconds) in enumerate(steps):
        planned_at = max(now, 1e3 * timer.deadline)
        now = planned_at + launch_ms
        start = max([now, *ends[-1:]])
        idle += start - ends[-1] if ends else 0
        ends.append(start + milliseconds)
        leads.append(start - planned_at)
        if index:
            times = {"planned_at": planned_at, "waited_from": now, "now": max(now, ends[-2])}
            now = times["now"]
            timer.note_retired(steps[index - 1][0], plan, **{k: t / 1e3 for k, t in times.items()})
    return leads, idle


@pytest.mark.parametrize(("step_ms", "lead_ms"), [(20, 3), (6, 3), (2, 2)])
def test_steady_decodes_are_planned_just_in_time(step_ms, lead_ms):
    leads, idle = simulate([(decodes(8), step_ms)] * 10)
    assert leads[3:] == pytest.approx([lead_ms] * 7)
    assert idle == 0


def test_the_device_never_idles_after_a_prefill_or_as_the_batch_shrinks():
    steps = [(decodes(8), 20)] * 4 + [(Plan(slots=[0]), 90)] + [(decodes(9), 20)] * 4
    assert simulate(steps + [(decodes(1), 4)] * 4)[1] == 0


def test_one_slow_step_costs_one_pause():
    steps = [(decodes(8), 6)] * 4 + [(decodes(8), 16)] + [(decodes(8), 6)] * 20
    assert simulate(steps)[1] <= 10


def test_no_plan_waits_after_the_device_has_rested():
    timer = PlanTimer()
    timer.note_retired(decodes(1), decodes(1), planned_at=1, waited_from=1, now=2)
    timer.note_drained()
    timer.note_retired(decodes(1), decodes(1), planned_at=60, waited_from=60, now=61)
    assert timer.deadline == 61
