"""Drafts change no output, and each draft model computes what a plain reference does."""

import pytest
import torch
from msgspec.structs import replace

from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.grammar.store import GrammarStore
from appliance.models.files.draft import read_draft_model
from appliance.protocol.output import FinishReason
from appliance.protocol.request import Identity
from tests.support.adapters import OPTIONS, save_adapter, store_adapter
from tests.support.drafters import (
    eagle_logits,
    hot_requests,
    save_eagle,
    save_lookalike,
    save_speculator,
    watch_drafts,
)
from tests.support.engine import (
    ENDS,
    ask,
    constrained,
    generate,
    grammar_config,
    random_prompt,
    start_engine,
)
from tests.support.models import TOKENS, Reference, save_model

PATTERN = "The quick brown fox [a-z]{3} over the lazy dog, [0-9]{2} and the assistant answers"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("speculation")
    model = save_model(home / "main", num_hidden_layers=8)
    save_lookalike(model, home / "STANDALONE", noise=0.03)
    save_eagle(home / "EAGLE3")
    return home


@pytest.fixture(scope="module")
def grammars(home):
    """Makes all engines share one grammar store, whose compiler takes seconds to start."""
    store = GrammarStore(grammar_config(home / "main", home)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("appliance.engine.builder.GrammarStore", lambda config: store)
        yield


@pytest.fixture(scope="module")
def baseline(home, grammars):
    """Options for an engine, requests with every feature, and their replies with no drafts."""
    model = home / "main"
    prefix = random_prompt(6, 99) * 7
    adapter = save_adapter(model, home / "adapter", **OPTIONS["everything"])
    adapted = {"identity": Identity(adapter=store_adapter(model, adapter, home / "store"))}
    options = {"adapters": AdapterConfig(str(home / "store"), slots=1)}
    three_tokens = {"logit_bias": dict.fromkeys([2, 7, 8], 30.0), "stop_ids": ENDS}
    kinds = [
        lambda p: ask(p, 40, prompt_from=0),
        lambda p: ask(p, 37, n=2, temperature=4.0, top_p=0.95, seed=5),
        lambda p: ask(p, 40, temperature=0.7, top_k=5, seed=6) | adapted,
        lambda p: ask(p, 33, repetition_penalty=1.3, frequency_penalty=0.1, temperature=3.0),
        lambda p: ask(p, 40, min_tokens=21, temperature=9.0, **three_tokens),
        lambda p: (
            ask(p, 90, stop_ids=ENDS, temperature=3.0) | constrained("regex", pattern=PATTERN)
        ),
        lambda p: ask(p, 40, stop_ids=ENDS) | constrained("regex", 19, pattern="[0-9]+") | adapted,
        lambda p: ask(p, 50, logit_bias={9: 3.5}),
        lambda p: ask(p, 9) | {"hidden_from": 0},
        lambda p: ask(p, 2) | {"logprob_options": None},
        lambda p: ask(p, 40, logit_bias={7: 30.0}),  # N-grams predict it, whatever the timing.
    ]
    prompts = [prefix[: 5 * i] + random_prompt(1 + i % 3, i) for i in range(len(kinds))]
    requests = [kinds[i](prompt) | {"priority": i} for i, prompt in enumerate(prompts)]
    return options, requests, generate(start_engine(model, **options), requests)


def start_speculative_engine(home, algorithm, **options):
    draft = home / algorithm if algorithm != "NGRAM" else None
    return start_engine(home / "main", algorithm, draft, **options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"depth": 1}, id="plain", marks=pytest.mark.long),
        pytest.param({"depth": 3}, id="deep", marks=pytest.mark.long),
        pytest.param({"depth": 2, "max_total_tokens": 160, "step_tokens": 16}, id="tiny pool"),
    ],
)
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3"])
def test_replies_are_those_without_drafts(home, baseline, algorithm, options):
    common, requests, expected = baseline
    replies = generate(
        start_speculative_engine(home, algorithm, **common | options), requests, steps_between=4
    )
    for reply, plain in zip(replies, expected, strict=True):
        assert (reply.tokens, reply.last.finish) == (plain.tokens, plain.last.finish)
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
        assert len(reply.hidden) == len(plain.hidden)
    assert 10 < sum(r.accepted for r in replies) < sum(r.drafts for r in replies)
    assert any(r.last.preemptions for r in replies) == ("max_total_tokens" in options)


def test_a_standalone_drafters_logits_are_transformers(home, tmp_path, monkeypatch):
    draft = save_model(tmp_path, "qwen3", head_dim=8, hidden_size=48, vocab_size=TOKENS + 1)
    engine = start_engine(home / "main", "STANDALONE", draft, step_tokens=16, depth=2)
    seen = watch_drafts(engine, monkeypatch)
    reference = Reference(draft)
    replies = generate(engine, hot_requests(random_prompt(21, 9)), steps_between=5)
    assert replies[2].last.cached_tokens == 21
    assert all(0 < reply.accepted < reply.drafts for reply in replies)
    for tokens, drafts, logits in seen:
        expected = reference.logits(tokens + drafts)[-1]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, (2, 4, 5)),
        (
            {"pickled": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}},
            (1, 3, 7),
        ),
    ],
)
def test_an_eagle_heads_logits_are_the_references(home, tmp_path, monkeypatch, changes, layers):
    tensors = save_eagle(tmp_path / "head", **changes)
    assert_eagle_logits(home, tmp_path / "head", monkeypatch, tensors, layers)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({"model_type": "llama"}, {"norm_before_residual": True, "norm_before_fc": True}),
        (
            {"model_type": "qwen3", "sliding_window": 6, "layer_types": ["sliding_attention"]},
            {"norm_output": True, "fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 6]},
        ),
    ],
)
def test_a_head_in_the_speculators_format(home, tmp_path, monkeypatch, layer, options):
    tensors = save_speculator(tmp_path / "head", layer, **options)
    layers = options.get("eagle_aux_hidden_state_layer_ids", (2, 4, 5))
    options = options | {"window": layer.get("sliding_window", 10**6)}
    assert_eagle_logits(home, tmp_path / "head", monkeypatch, tensors, layers, **options)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ("llama", {"speculators_model_type": "dflash"}, "of the type 'dflash'"),
        ("gemma2", {}, "layer is a 'gemma2'"),
        ("llama", {"target_hidden_size": 128}, "not an EAGLE-3 head for this model"),
    ],
)
def test_other_speculators_are_refused_by_name(home, tmp_path, layer, options, message):
    save_speculator(tmp_path / "head", {"model_type": layer}, **options)
    with pytest.raises(StartError, match=message):
        start_engine(home / "main", "EAGLE3", tmp_path / "head")


def assert_eagle_logits(home, head, monkeypatch, tensors, layers, **options):
    engine = start_engine(home / "main", "EAGLE3", head, step_tokens=16, depth=2)
    seen = watch_drafts(engine, monkeypatch)
    model = Reference(home / "main").model
    replies = generate(engine, hot_requests([]), steps_between=5)
    assert all(0 < reply.accepted < reply.drafts for reply in replies)
    assert {len(drafts) for _, drafts, _ in seen} == {0, 1, 2}
    for tokens, drafts, logits in seen:
        expected = eagle_logits(tensors, model, layers, tokens, drafts, **options)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_what_a_grammar_forces_is_drafted(home, grammars):
    engine = start_speculative_engine(home, "NGRAM")
    longest_first = {"logit_bias": {token: 20.0 + token for token in range(259, TOKENS)}}
    fields = ask([5], 90, stop_ids=ENDS, **longest_first)
    endless = constrained("grammar", grammar='root ::= "a" root')
    dead_end = constrained("grammar", grammar='root ::= "012" x\nx ::= x')
    constraints = [constrained("regex", pattern=PATTERN), endless, dead_end]
    matching, looping, stuck = generate(engine, [fields | constraint for constraint in constraints])
    assert matching.last.finish is FinishReason.STOP
    assert matching.accepted > len(matching.tokens) / 3
    assert (looping.last.finish, looping.accepted) == (FinishReason.LENGTH, 66)
    assert len(stuck.tokens) == 3
    assert "dead end" in stuck.last.error


def test_a_stop_among_accepted_drafts_ends_the_reply_there(tiny):
    engine = start_engine(tiny, "STANDALONE", tiny)
    fields = ask([5, 6], 12, temperature=2.0)
    (complete,) = generate(engine, [fields])
    assert complete.accepted == complete.drafts == 8
    for length in range(1, 7):
        sampling = replace(fields["sampling"], stop_ids=frozenset([complete.tokens[length - 1]]))
        (stopped,) = generate(engine, [fields | {"sampling": sampling}])
        assert (stopped.tokens, len(stopped.output_logprobs)) == (complete.tokens[:length], length)


def test_a_draft_model_that_does_not_suit_is_refused(home, tiny, tmp_path):
    def read(main, algorithm, draft=None, **flags):
        path = draft and str(draft)
        settings = Settings(
            speculative_algorithm=algorithm, speculative_draft_model_path=path, **flags
        )
        return read_draft_model(read_model(str(main), settings)[0], settings)

    other = save_model(tmp_path / "other")
    tokenizer_json = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(tokenizer_json.replace('"a": ', '"a": 1'))
    save_eagle(tmp_path / "narrow", hidden=32)
    for arguments, flags, message in [
        (("STANDALONE",), {}, "give both"),
        (("ngram", tiny), {}, "give both"),
        ((None,), {"speculative_num_steps": 3}, "choose a --speculative-algorithm"),
        (("NGRAM",), {"is_embedding": True}, "does not generate"),
        (("STANDALONE", other), {}, "other tokens"),
        (("STANDALONE", save_model(tmp_path / "few", vocab_size=300)), {}, "cannot generate"),
        (("STANDALONE", home / "EAGLE3"), {}, "is not supported"),
        (("EAGLE3", tiny), {}, "not an EAGLE-3 head"),
        (("EAGLE3", tmp_path / "narrow"), {}, "width of 64"),
    ]:
        with pytest.raises(StartError, match=message):
            read(home / "main", *arguments, **flags)
