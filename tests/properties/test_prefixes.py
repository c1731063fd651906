"""The groups of rows whose prefix attention reads once. The rig checks each one's pages."""

import random

import pytest

from appliance.protocol.plan import Prefix
from tests.support.rig import VOCABULARY, Rig, naive, request


def text(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def groups_among(prompts, tenants=None):
    """In the step after all have begun, with their common beginnings in the cache."""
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
    twigs = [left + text(150, 10 + index // 2) for index in range(6)]
    assert groups_among(twigs) == [Prefix(1920, [*range(6)])]


def test_a_small_saving_and_another_tenants_pages_make_no_group():
    assert groups_among([text(1030, 0)] * 9) == [Prefix(1024, [*range(9)])]
    assert groups_among([text(1030, 0)] * 8) == []
    assert groups_among([text(1030, 0)] * 9, tenants=[""] * 8 + ["other"]) == []


@pytest.mark.parametrize("seed", range(6))
def test_groups_stay_true_through_drafts_preemptions_and_flushes(seed):
    rng, stems = random.Random(seed), [text(400, stem) for stem in range(2)]
    drafter = [None, 0.8][seed % 2]
    rig = Rig(
        pages=rng.choice([70, 200]), step_tokens=150, depth=2, drafter=drafter, min_saved_tokens=1
    )
    asks = [
        request(
            3 * i, rng.choice(stems)[: rng.randint(100, 400)] + text(i, i), 30, n=rng.randint(1, 3)
        )
        for i in range(14)
    ]
    for ask in asks:
        rig.scheduler.add(ask)
        for _ in range(rng.randint(0, 6)):
            rig.step()
        if rng.random() < 0.15:
            rig.scheduler.flush()
    rig.drain()
    assert all(rig.replies[a.id + i].tokens == naive(a, i) for a in asks for i in range(a.n))
    assert any(plan.prefixes and bool(plan.draft_tokens) == bool(drafter) for plan in rig.plans)
