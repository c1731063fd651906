"""The groups of rows whose prefix attention reads once. The rig checks each one's pages."""

import random

import pytest

from appliance.protocol.plan import Prefix
from tests.support.rig import VOCABULARY, Rig, naive_output, request


def text(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def groups_among(prompts, tenants=None):
    """Returns the shared prefixes of a step that decodes all the prompts, once they are cached."""
    rig = Rig(pages=4000, slots=40, step_tokens=50_000)
    for index, prompt in enumerate(prompts):
        rig.scheduler.add(request(100 + index, prompt, 1, tenants[index] if tenants else ""))
        rig.drain()
    for index, prompt in enumerate(prompts):
        rig.scheduler.add(request(index, [*prompt, 0], 2, tenants[index] if tenants else ""))
    rig.drain()
    return sorted(rig.plans[-1].prefixes)


def test_the_branch_that_saves_most_is_chosen():
    system, left, right = text(300, 0), text(2000, 1), text(1000, 2)
    branches = [system + left] * 4 + [system + right] * 4 + [text(400, 3)]
    assert groups_among(branches) == [Prefix(1280, [4, 5, 6, 7]), Prefix(2176, [0, 1, 2, 3])]
    short_branches = [left + text(150, 10 + index // 2) for index in range(6)]
    assert groups_among(short_branches) == [Prefix(1920, [*range(6)])]


def test_a_small_saving_and_another_tenants_pages_make_no_group():
    assert groups_among([text(1030, 0)] * 9) == [Prefix(1024, [*range(9)])]
    assert groups_among([text(1030, 0)] * 8) == []
    assert groups_among([text(1030, 0)] * 9, tenants=[""] * 8 + ["other"]) == []


@pytest.mark.parametrize("seed", range(6))
def test_groups_stay_true_through_drafts_preemptions_and_flushes(seed):
    rng = random.Random(seed)
    prefixes = [text(400, 0), text(400, 1)]
    drafter = [None, 0.8][seed % 2]
    rig = Rig(
        pages=rng.choice([70, 200]), step_tokens=150, depth=2, drafter=drafter, min_saved_tokens=1
    )
    requests = []
    for i in range(14):
        prompt = rng.choice(prefixes)[: rng.randint(100, 400)] + text(i, i)
        requests.append(request(3 * i, prompt, 30, n=rng.randint(1, 3)))
    for sent in requests:
        rig.scheduler.add(sent)
        for _ in range(rng.randint(0, 6)):
            rig.step()
        if rng.random() < 0.15:
            rig.scheduler.flush()
    rig.drain()
    for sent in requests:
        for index in range(sent.n):
            assert rig.replies[sent.id + index].tokens == naive_output(sent, index)
    assert any(plan.prefixes and bool(plan.draft_tokens) == bool(drafter) for plan in rig.plans)
