"""Which drafts are verified, when each step takes the time that the planner expects."""

import random

import pytest

from appliance.config.engine import DraftCosts
from appliance.scheduler.ngram import NgramProposer, initial_match_rates
from tests.support.rig import Rig, request

ROWS = range(33)
COSTS = DraftCosts(
    step=[1 + max(n - 16, 0) / 16 for n in ROWS],
    drafter_update=[0.1] * 33,
    draft_token=[0.15] * 33,
    kv_token=1e-4,
)


def decoding_time(streams, drafter, depth):
    rig = Rig(pages=400, slots=streams, step_tokens=400, depth=depth, drafter=drafter, costs=COSTS)
    # Equal lengths would keep the plain run in lockstep, where no slot is ever empty.
    num_requests = {1: 20, 6: 120, 32: 96}[streams]
    for index in range(num_requests):
        rig.scheduler.add(request(index, [index % 5, 1, 2], count=40 + index * 7 % 41))
    rig.drain()
    total = 0
    for plan in rig.plans:
        total += COSTS.step[len(plan.slots)] + COSTS.kv_token * sum(plan.seq_lens)
        if plan.kind == "decode" and drafter not in (None, "ngram"):
            num_draft_steps = max(map(len, plan.draft_tokens.values()), default=0)
            update_cost = COSTS.drafter_update[0] if plan.updates_drafter else 0
            total += update_cost + COSTS.draft_token[0] * num_draft_steps
    return total


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("streams", [1, 6, 32])
def test_drafts_that_fail_cost_under_two_percent_and_good_ones_pay(streams, depth):
    plain = decoding_time(streams, None, depth)
    for drafter in "ngram", 0.0, 0.3:  # The fake device's text is random.
        assert decoding_time(streams, drafter, depth) < 1.02 * plain, drafter
    max_ratio = {1: 0.55, 6: 0.75, 32: 1.02}[streams]
    assert decoding_time(streams, 0.9, depth) < max_ratio * plain


def test_an_ngram_draft_goes_on_from_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices([0, 1, 0xD800, 200_000], k=rng.randint(1, 60))
        guessed = [token for token, _ in NgramProposer(tokens, initial_match_rates()).guess(70)]
        matches = [
            (size, end)
            for size in range(1, 9)
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        expected = []
        if matches:
            _, match_end = max(matches)
            expected = (tokens[match_end:] * 70)[:70]
        assert guessed == expected


def test_the_ngram_proposer_learns_its_match_rates_from_the_text():
    probabilities = []
    for text in list(range(50)) * 8, random.Random(0).choices(range(20), k=400):
        tokens = []
        proposer = NgramProposer(tokens, initial_match_rates())
        for token in text:
            tokens.append(token)
            guesses = proposer.guess(1)
        _, probability = guesses[0]
        probabilities.append(probability)
    assert probabilities[0] > 0.98
    assert probabilities[1] < 0.2


@pytest.mark.parametrize("depth", [1, 2])
def test_ngram_drafts_get_back_in_step_after_an_edit(depth, monkeypatch):
    source = random.Random(0).sample(range(10, 1000), 300)
    edited = [token for at, token in enumerate(source) if at % 50 != 43]
    text = source + edited
    monkeypatch.setattr("tests.support.rig.sample", lambda context, _: text[len(context)])
    rig = Rig(step_tokens=400, depth=depth, drafter="ngram")
    rig.scheduler.add(request(0, source, count=len(edited)))
    rig.drain()
    assert rig.replies[0].tokens == edited
    assert len(rig.plans) < len(edited) / 3.5
