"""Drives an engine in the test's own process."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from appliance.config.engine import EngineConfig
from appliance.config.settings import Settings
from appliance.engine.builder import build_engine
from appliance.launch.model_files import read_model
from appliance.protocol.request import Request, Sampling, Scoring
from tests.support.models import TOKENS


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    hidden: bytes = b""
    last: object = None

    def add(self, output):
        assert not (self.last and self.last.finish), "an output came after the last one"
        self.tokens += output.tokens
        self.scores += output.scores or []
        self.prompt_scores += output.prompt_scores or []
        self.hidden += output.hidden
        self.last = output

    @property
    def logprobs(self):
        return [score.logprob for score in self.prompt_scores + self.scores]


def start_engine(folder, **options):
    model, _ = read_model(str(folder), Settings())
    defaults = {"device": "cpu", "max_total_tokens": 8192, "warm_up": False}
    return build_engine(EngineConfig(model, **defaults | options))


def random_prompt(length, seed):
    return random.Random(seed).choices(range(3, TOKENS), k=length)


def ask(prompt, count, n=1, prompt_from=None, **sampling):
    return {
        "prompt": prompt,
        "sampling": Sampling(count, **sampling),
        "n": n,
        "scoring": Scoring(3, prompt_from),
    }


def generate(engine, asks, steps_between=0):
    """One reply for each sequence, in order."""
    replies, total = defaultdict(Reply), 0

    def step():
        engine.step()
        for output in engine.scheduler.take_outputs().get(0, []):
            replies[output.id].add(output)

    for fields in asks:
        engine.scheduler.add(Request(total, **fields))
        total += fields["n"]
        for _ in range(steps_between):
            step()
    while not engine.scheduler.idle:
        step()
    engine.scheduler.check()
    assert engine.scheduler.load().kv_tokens_in_use == 0
    return [replies[index] for index in range(total)]
