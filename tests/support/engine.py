"""Drives an engine in the test's own process."""

import itertools
import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from unittest.mock import patch

import msgspec
import pytest
import torch
from tokenizers import Tokenizer

from appliance.config.engine import DraftCosts, EngineConfig, GrammarConfig, SpeculationConfig
from appliance.config.settings import Settings
from appliance.engine.builder import build_engine
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.frontend.startup.model import read_model
from appliance.models.files.draft import read_draft_model
from appliance.protocol.request import (
    Constraint,
    GrammarVocabulary,
    LogprobOptions,
    Request,
    Sampling,
)
from tests.support.models import END, TOKENS

ENDS = frozenset([END])
FREE_DRAFTS = DraftCosts(
    step=[1.0] * 33, drafter_update=[0.0] * 33, draft_token=[0.0] * 33, kv_token=0.0
)


@dataclass
class Reply:
    """The outputs of one sequence, joined."""

    tokens: list = field(default_factory=list)
    output_logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    hidden: bytes = b""
    routed_experts: bytes = b""
    drafts: int = 0
    accepted: int = 0
    last: object = None

    def add(self, output):
        assert not (self.last and self.last.finish), "an output came after the last one"
        self.tokens += output.tokens
        self.output_logprobs += output.logprobs or []
        self.prompt_logprobs += output.prompt_logprobs or []
        self.hidden += output.hidden
        self.routed_experts += output.routed_experts
        self.drafts += output.drafts
        self.accepted += max(len(output.tokens) - 1, 0)
        self.last = output

    @property
    def logprobs(self):
        return [entry.logprob for entry in self.prompt_logprobs + self.output_logprobs]


def start_engine(*args, **options):
    return build_engine(engine_config(*args, **options))


def engine_config(folder, algorithm=None, draft_folder=None, flags=(), **options):
    """Returns a small CPU engine's config. With `algorithm`, it verifies every draft it can."""
    model, _ = read_model(str(folder), Settings(**dict(flags)))
    if algorithm:
        path = draft_folder and str(draft_folder)
        settings = Settings(speculative_algorithm=algorithm, speculative_draft_model_path=path)
        options["speculation"] = SpeculationConfig(
            3, read_draft_model(model, settings), FREE_DRAFTS
        )
    defaults = {"device": "cpu", "max_total_tokens": 8192, "warm_up": False, "pace": 0}
    return EngineConfig(model, **defaults | options)


def counter_value(counter):
    """Returns the value of one of an engine's counters."""
    return counter.collect()[0].samples[0].value


def random_prompt(length, seed):
    return random.Random(seed).choices(range(3, TOKENS), k=length)


def ask(prompt, count, n=1, prompt_from=None, **sampling):
    """Returns the fields of a `Request` for `count` tokens with logprobs, all but its id."""
    return {
        "prompt": prompt,
        "sampling": Sampling(count, **sampling),
        "n": n,
        "logprob_options": LogprobOptions(3, prompt_from),
    }


def constrained(kind, min_tokens=0, **source):
    """Returns the request field for a grammar, given as a format of xgrammar's structural tags."""
    tag = json.dumps({"type": "structural_tag", "format": {"type": kind, **source}})
    return {"constraint": Constraint(tag, ENDS, min_tokens)}


def grammar_config(model, folder):
    """Returns a `GrammarConfig` for the model's vocabulary, and the bytes of each token."""
    vocabulary = Vocabulary(Tokenizer.from_file(str(model / "tokenizer.json")))
    tokens = [b"" if i <= END else vocabulary.bytes_of(i) for i in range(TOKENS)]
    (folder / "vocabulary").write_bytes(msgspec.msgpack.encode(GrammarVocabulary(tokens, [END])))
    return GrammarConfig(str(folder / "vocabulary")), tokens


def generate(engine, requests, steps_between=0):
    """Runs the requests to their end, and returns a `Reply` for each sequence, in order."""
    replies = defaultdict(Reply)
    num_sequences = 0

    def step():
        engine.loop.step()
        for output in engine.scheduler.outputs.take().get(0, []):
            replies[output.id].add(output)

    for fields in requests:
        engine.scheduler.add(Request(num_sequences, **fields))
        num_sequences += fields["n"]
        for _ in range(steps_between):
            step()
    while not engine.scheduler.is_idle:
        step()
    engine.scheduler.check()
    assert engine.scheduler.load().kv_tokens_in_use == 0
    return [replies[index] for index in range(num_sequences)]


def assert_equal_to_reference(reference, requests, replies):
    """Asserts that greedy replies have the reference's tokens, logprobs and top logprobs."""
    for fields, reply in zip(requests, replies, strict=True):
        tokens = fields["prompt"] + reply.tokens
        max_tokens = fields["sampling"].max_tokens
        logprobs = reference.logits(tokens)[:-1].log_softmax(-1)
        best = logprobs[:, : reference.sampled].topk(3)
        assert reply.tokens == best.indices[len(logprobs) - max_tokens :, 0].tolist()
        first = fields["logprob_options"].prompt_from
        if first is None:
            first = len(fields["prompt"]) - 1
        expected = reference.logprobs(tokens)[first:].tolist()
        assert reply.logprobs == pytest.approx(expected, abs=1e-3)
        entries = reply.prompt_logprobs + reply.output_logprobs
        top_logprobs = torch.tensor([entry.top_logprobs for entry in entries])
        torch.testing.assert_close(top_logprobs, best.values[first:], atol=1e-3, rtol=0)


def generate_while_resizing(engine, requests, shares):
    """As `generate`, but every few steps the pools get the next share of their first size."""
    first_bytes = engine.pools.num_bytes
    shares = iter(shares)
    step = engine.loop.step
    counter = itertools.count()

    def step_then_resize():
        step()
        if next(counter) % 6 == 5 and (share := next(shares, None)):
            engine.loop.drain()
            engine.scheduler.gate.sleep()
            engine.runner.free_graphs()
            engine.pools.empty()
            engine.pools.resize(int(share * first_bytes))
            engine.runner.recapture_graphs()
            engine.scheduler.gate.wake()

    with patch.object(engine.loop, "step", step_then_resize):
        replies = generate(engine, requests, steps_between=2)
    assert next(shares, None) is None
    return replies
