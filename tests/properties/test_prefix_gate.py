"""Requests that arrive together compute their common prefix once."""

import random

import pytest

from appliance.protocol.request import Identity, LogprobOptions
from tests.support.rig import Rig, request

PROMPT = random.Random(0).choices(range(3, 300), k=512)


def started(requests, **options):
    rig = Rig(**{"pages": 1000, "slots": 16, "step_tokens": 4096, "depth": 2} | options)
    for each in requests:
        rig.scheduler.add(each)
    rig.step()
    return rig


def prompt_tokens(rig):
    return sum(plan.num_tokens - plan.num_decode_rows for plan in rig.plans)


@pytest.mark.parametrize("step_tokens", [100, 300, 4096])
def test_a_prompts_rollouts_compute_it_once_and_read_it_once(step_tokens):
    rig = started(
        [request(i, PROMPT, 30) for i in range(8)], step_tokens=step_tokens, min_saved_tokens=1
    )
    rig.drain()
    assert len(PROMPT) <= prompt_tokens(rig) <= len(PROMPT) + 7 * 16
    assert any(len(prefix.rows) == 8 for plan in rig.plans for prefix in plan.prefixes)


@pytest.mark.parametrize(("snapshots", "num_computations"), [(0, 1), (60, 2)])
def test_a_common_beginning_is_shared_too(snapshots, num_computations):
    rig = started([request(i, PROMPT + [i] * 600) for i in range(8)], snapshots=snapshots)
    rig.drain()
    assert prompt_tokens(rig) == num_computations * len(PROMPT) + 8 * 600


@pytest.mark.parametrize(
    "second",
    [
        request(1, PROMPT, tenant="other"),
        request(1, PROMPT, identity=Identity(salt=("other",))),
        request(1, [2, *PROMPT[1:]]),
        request(1, PROMPT[:200] + [2] * 312),
        request(1, PROMPT, logprob_options=LogprobOptions(prompt_from=0)),
    ],
    ids=["tenant", "salt", "first token", "a short prefix", "prompt logprobs"],
)
def test_a_request_that_could_reuse_little_does_not_wait(second):
    assert len(started([request(0, PROMPT), second]).plans[0].admissions) == 2


def test_later_requests_pass_one_that_waits():
    rig = started([request(0, PROMPT), request(1, PROMPT), request(2, [2] * 50)])
    assert [each.request.id for each in rig.plans[0].admissions] == [0, 2]


def test_no_online_request_waits_for_an_offline_one():
    rig = started([request(0, PROMPT, is_offline=True)], step_tokens=64)
    rig.scheduler.add(request(1, PROMPT))
    rig.step()
    assert [each.request.id for each in rig.plans[1].admissions] == [1]


@pytest.mark.parametrize("action", ["abort", "flush"])
def test_the_wait_ends_when_the_prefix_will_not_come(action):
    rig = started([request(0, PROMPT), request(1, PROMPT)], step_tokens=600, pages=40)
    assert rig.scheduler.load().waiting == 1
    rig.scheduler.abort([0]) if action == "abort" else rig.scheduler.flush()
    rig.drain()
    assert len(rig.replies[1].tokens) == 4
