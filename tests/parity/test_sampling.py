"""The sampler and the logits processor, against their definitions on `transformers`' logits."""

from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from appliance.protocol.output import FinishReason
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.models import ROWS, TOKENS, Reference

PROMPT = random_prompt(20, 0)


@pytest.fixture(scope="module")
def engine(tiny):
    return start_engine(tiny, depth=2, slots=256)


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 5}, {"top_p": 0.4}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.5, "min_p": 0.1}],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(engine, reference, filters):
    draws = 2000
    temperature = 0.7
    logits = reference.logits(PROMPT)[-1, :TOKENS]
    probabilities, ids = (logits / temperature).softmax(-1).sort(descending=True)
    allowed = (
        (torch.arange(TOKENS) < filters.get("top_k", TOKENS))
        & (probabilities.cumsum(0) - probabilities < filters.get("top_p", 2))
        & (probabilities >= filters.get("min_p", 0) * probabilities[0])
    )
    expected = probabilities[allowed] / probabilities[allowed].sum() * draws
    replies = generate(
        engine, [ask(PROMPT, 1, n=draws, temperature=temperature, seed=1, **filters)]
    )
    counts = Counter(reply.tokens[0] for reply in replies)
    assert set(counts) <= set(ids[allowed].tolist())
    observed = torch.tensor([counts[token] for token in ids[allowed].tolist()])
    common = expected > 10
    chi_square = ((observed - expected) ** 2 / expected)[common].sum()
    assert chi_square < common.sum() + 4 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize("stride", [1, 2**32], ids=["small", "round"])
def test_the_seeds_that_people_type_draw_as_fairly_as_any(engine, reference, stride):
    draws = 600
    expected = reference.logits(PROMPT)[-1, :TOKENS].softmax(-1) * draws
    requests = [ask(PROMPT, 1, temperature=1.0, seed=seed * stride) for seed in range(draws)]
    tokens = torch.tensor([reply.tokens[0] for reply in generate(engine, requests)])
    assert (tokens.bincount(minlength=TOKENS) < expected + 5 * expected.sqrt() + 3).all()


def test_a_seed_fixes_the_output_through_batching_and_preemption(engine, tiny):
    def requests():
        fields = {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.5}
        return [ask(PROMPT, 50, n=2, seed=seed, **fields) for seed in (0, 1, 2**32, 2**64 - 1)]

    alone = [reply.tokens for fields in requests() for reply in generate(engine, [fields])]
    batched = generate(start_engine(tiny, max_total_tokens=160, step_tokens=8, depth=2), requests())
    assert any(reply.last.preemptions for reply in batched)
    assert [reply.tokens for reply in batched] == alone
    assert len(set(map(tuple, alone))) == len(alone)


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.8, 0, 0), (1, 1.5, 0), (1, 0, -2), (0.6, -0.3, 1)]
)
def test_penalties_equal_their_definitions(engine, reference, repetition, frequency, presence):
    bias = {7: 3.0, 11: 2.5}  # So that tokens repeat.

    def process_logits(logits, tokens):
        penalize = RepetitionPenaltyLogitsProcessor(float(repetition))
        logits = penalize(torch.tensor([tokens]), logits[None])[0]
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= frequency * count + presence
        for token, value in bias.items():
            logits[token] += value
        return logits

    penalties = {"repetition_penalty": repetition, "frequency_penalty": frequency}
    penalized, plain = generate(
        engine,
        [ask(PROMPT, 30, presence_penalty=presence, logit_bias=bias, **penalties), ask(PROMPT, 30)],
    )
    assert penalized.tokens == reference.greedy(PROMPT, 30, process_logits)
    assert plain.tokens == reference.greedy(PROMPT, 30)
    before = PROMPT + penalized.tokens[:-1]
    logprobs = process_logits(reference.logits(before)[-1], before).log_softmax(-1)
    last = logprobs[penalized.tokens[-1]]
    assert penalized.logprobs[-1] == pytest.approx(float(last), abs=1e-3)


def test_logprobs_follow_the_temperature_but_not_top_k(engine, reference):
    (reply,) = generate(engine, [ask(PROMPT, 1, temperature=0.5, top_k=1)])
    expected = (reference.logits(PROMPT)[-1] / 0.5).log_softmax(-1)[reply.tokens[0]]
    assert reply.logprobs == pytest.approx([float(expected)], abs=1e-3)


def test_min_tokens_masks_stop_ids_until_it_is_reached(engine):
    fields = {"stop_ids": frozenset([0, 9]), "logit_bias": {0: 90.0, 9: 80.0}}
    late, early = generate(
        engine, [ask(PROMPT, 20, min_tokens=5, **fields), ask(PROMPT, 1, **fields)]
    )
    assert (len(late.tokens), late.tokens[-1], late.last.finish) == (6, 0, FinishReason.STOP)
    assert (early.tokens, early.last.finish) == ([0], FinishReason.STOP)  # A stop beats the length.


def test_rows_past_the_tokenizer_are_never_sampled_or_listed(engine):
    bias = dict.fromkeys(range(TOKENS, ROWS), 100.0)
    replies = generate(engine, [ask(PROMPT, 8, temperature=t, logit_bias=bias) for t in (0, 5)])
    assert max(token for reply in replies for token in reply.tokens) < TOKENS
    assert max(max(entry.top_ids) for reply in replies for entry in reply.output_logprobs) < TOKENS


def test_a_request_with_every_token_masked_fails_alone(engine, reference):
    masked = ask(
        PROMPT, 4, min_tokens=2, temperature=1.0, top_p=0.5, stop_ids=frozenset(range(TOKENS))
    )
    failed, healthy = generate(engine, [masked, ask(PROMPT, 4)])
    assert (failed.tokens, failed.last.finish) == ([], FinishReason.ERROR)
    assert healthy.tokens == reference.greedy(PROMPT, 4)
