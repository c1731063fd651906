"""The steps that a GPU runs at the start, for its warm-up and its pace, here on the CPU."""

from types import SimpleNamespace

import pytest

from appliance.engine.calibration import measure_pace
from appliance.engine.pace import Pace
from appliance.engine.random_prompts import RandomPrompts
from appliance.engine.step_size import StepSize
from appliance.engine.warmup import warm_up_shared_prefixes, warm_up_sizes
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.models import Reference
from tests.support.rig import Rig


def record_plans(engine, monkeypatch):
    plans = []
    forward = engine.runner.forward

    def recording_forward(plan, heartbeat):
        plans.append(plan)
        return forward(plan, heartbeat)

    monkeypatch.setattr(engine.runner, "forward", recording_forward)
    return plans


def test_the_warm_up_runs_both_ends_of_each_range_of_sizes(tiny, monkeypatch):
    engine = start_engine(tiny, step_tokens=48, slots=8)
    plans = record_plans(engine, monkeypatch)
    prompts = RandomPrompts(engine.info, generates=True)
    step = StepSize(tokens=36, slots=8, draft_rows=0)
    warm_up_sizes(engine.loop, engine.scheduler, prompts, step, with_adapter=False)
    prefills = [plan.num_tokens for plan in plans if plan.prefill_pages]
    assert prefills == [2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 36]
    assert {len(plan.slots) for plan in plans if not plan.prefill_pages} == {1, 2, 3, 4, 5, 8}


@pytest.mark.parametrize("groups", [{}, {"snapshots": 100}, {"windows": {128: 2000}}], ids=str)
def test_the_warm_up_shares_a_prefix_with_and_without_a_prefill_beside_it(groups):
    rig = Rig(pages=2000, slots=16, step_tokens=8192, depth=2, min_saved_tokens=8192, **groups)
    warm_up_shared_prefixes(rig, rig.scheduler, SimpleNamespace(max_request_tokens=1300), 8192)
    assert {bool(plan.prefill_pages) for plan in rig.plans if plan.prefixes} == {False, True}


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 1024),
        ({"max_total_tokens": 800}, 512),
        ({"max_total_tokens": 32}, 0),
        ({"flags": {"context_length": 24}}, 512),
        ({"slots": 1}, 0),
        ({"algorithm": "NGRAM"}, 1024),
    ],
    ids=["plain", "small pool", "tiny pool", "short context", "one slot", "drafts"],
)
def test_the_pace_is_timed_on_whole_steps_of_varied_tokens(tiny, monkeypatch, options, tokens):
    engine = start_engine(tiny, step_tokens=1024, **options)
    plans = record_plans(engine, monkeypatch)

    def noisy_timer(launch):
        pending = launch()
        noise = 1.0 if len(plans) % 2 else 0.0
        return pending, 0.01 + 1e-6 * plans[-1].num_tokens + noise

    pace = measure_pace(engine.scheduler, engine.runner, engine.info, noisy_timer)
    assert pace == (Pace(tokens, pytest.approx(0.01 + 1e-6 * tokens)) if tokens else Pace(0))
    assert engine.scheduler.is_idle
    for plan in (plan for plan in plans if plan.num_tokens >= 512):
        assert len({token for each in plan.admissions for token in each.tokens}) > 100

    engine.scheduler.outputs.take()
    requests = [ask(random_prompt(10, 0), 4)]
    assert_equal_to_reference(Reference(tiny), requests, generate(engine, requests))
