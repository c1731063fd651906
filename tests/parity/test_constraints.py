"""Grammars, given embeddings and hidden states, with steps in flight and a pool that preempts."""

import numpy as np
import pytest
import torch

from appliance.grammar.matcher import MaskTimeBudget
from appliance.protocol.output import FinishReason
from appliance.protocol.request import Identity
from tests.support.engine import (
    ENDS,
    ask,
    constrained,
    generate,
    grammar_config,
    random_prompt,
    start_engine,
)
from tests.support.models import END, TOKENS, Reference


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    """An engine with a small KV pool, and the bytes of each token."""
    grammars, tokens = grammar_config(tiny, tmp_path_factory.mktemp("grammars"))
    engine = start_engine(tiny, depth=2, step_tokens=16, max_total_tokens=160, grammars=grammars)
    return engine, tokens


def test_all_at_once_equals_the_reference(tiny, engine):
    """The requests take turns to have a grammar, embeddings for a prompt, and neither."""
    engine, token_bytes = engine
    reference = Reference(tiny)
    non_digits = torch.tensor([not token.isdigit() for token in token_bytes])
    prompts = [random_prompt(30 + seed, seed) for seed in range(9)]
    requests = []
    for index, prompt in enumerate(prompts):
        stop_ids = ENDS if index % 3 == 0 else frozenset()
        fields = ask(prompt, 45, stop_ids=stop_ids) | {"hidden_from": 0}
        if index % 3 == 0:
            fields |= constrained("regex", pattern="[0-9]{40}")
        elif index % 3 == 1:
            vectors = reference.model.get_input_embeddings().weight[prompt].detach().numpy()
            fields |= {
                "prompt": [0] * len(prompt),
                "embeddings": vectors.tobytes(),
                "identity": Identity(salt=(str(index),)),
            }
        requests.append(fields | {"priority": index})  # Each newcomer preempts.
    generate(engine, requests[:1])  # So that the others do not finish while it compiles.
    replies = generate(engine, requests, steps_between=9)
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        if index % 3:
            assert reply.tokens == reference.greedy(prompt, 45)
        else:
            only_digits = reference.greedy(
                prompt, 40, lambda logits, _: logits[:TOKENS].masked_fill(non_digits, -torch.inf)
            )
            assert reply.tokens == [*only_digits, END]
        states = torch.tensor(np.frombuffer(reply.hidden, np.float32)).view(-1, 64)
        torch.testing.assert_close(
            states, reference.hidden_states(prompt + reply.tokens[:-1]), atol=2e-4, rtol=1e-4
        )
    for kind in range(3):
        assert any(reply.last.preemptions for reply in replies[kind::3])


def test_penalties_count_no_placeholder_of_an_embedding(tiny, engine):
    reference = Reference(tiny)
    prompt = random_prompt(8, 0)
    vectors = reference.model.get_input_embeddings().weight[prompt].detach().numpy()
    first = reference.greedy(prompt, 1)

    def penalized(logits, tokens):
        seen = tokens[len(prompt) :]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 2, logits[seen] * 2)
        return logits

    fields = ask(first * 8, 12, repetition_penalty=2.0) | {"embeddings": vectors.tobytes()}
    assert generate(engine[0], [fields])[0].tokens == reference.greedy(prompt, 12, penalized)


def test_a_bad_or_a_slow_grammar_ends_its_request_alone(engine):
    ambiguous = 'root ::= x "!"\nx ::= x x x | x x | [a-z]'
    requests = [
        ask([5], 150, stop_ids=ENDS) | constrained("grammar", grammar="root ::= missing"),
        ask([5], 9, stop_ids=ENDS) | constrained("grammar", grammar='root ::= "a" x\nx ::= x'),
        ask([5], 150, n=4, stop_ids=ENDS, logit_bias={3: -1e9})
        | {"identity": Identity("slow")}
        | constrained("grammar", grammar=ambiguous),
        ask([5], 20),
    ]
    bad, dead, *slow, plain = generate(engine[0], requests)
    assert dead.last.is_refusal is True
    assert "dead end" in dead.last.error
    assert bad.last.finish is FinishReason.ERROR
    assert bad.last.is_refusal is True
    assert "missing" in bad.last.error
    assert all("too long for each token" in reply.last.error for reply in slow)
    assert len(plain.tokens) == 20


def test_a_tenants_slow_masks_share_one_time_budget():
    budget = MaskTimeBudget()
    budget.spend("ambiguous", 1.5)
    assert not budget.permits("ambiguous")
    assert budget.permits("plain")
    budget.spend("another", 50)
    assert not budget.permits("plain")
    budget.counted_at -= 300
    assert budget.permits("another")
