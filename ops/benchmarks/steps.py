"""Times decode steps on an engine in this process, each sequence after a prompt of 1,024 tokens.

With a speculative algorithm, every step drafts and verifies all the tokens that the flags allow,
whether or not they pay. Without one, the largest batch is also timed with sampling and logprobs.

python ops/benchmarks/steps.py STREAMS,STREAMS... MODEL FLAGS...
"""

import random
import sys
import tempfile
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

from appliance.bench.workloads import WORKLOADS
from appliance.config.process_configs import engine_config
from appliance.config.sources import read_settings
from appliance.engine.builder import build_engine
from appliance.engine.engine import Engine
from appliance.frontend.startup.model import read_model
from appliance.models.files.draft import read_draft_model
from appliance.protocol.plan import NO_TOKEN
from appliance.protocol.request import LogprobOptions, Request, Sampling
from appliance.scheduler.sequence import Sequence
from appliance.scheduler.speculation import DraftPlanner

PROMPT_TOKENS = 1024
SETTLING_STEPS = 10
STEPS = 20
REPETITIONS = 3
MAX_TOKENS = 2048
REQUEST_IDS = count()


def step_milliseconds(
    engine: Engine, num_streams: int, logprobs: LogprobOptions | None = None, **sampling: Any
) -> float:
    scheduler = engine.scheduler
    ids = [next(REQUEST_IDS) for _ in range(num_streams)]
    for each in ids:
        prompt = random.choices(range(engine.info.sampled_ids), k=PROMPT_TOKENS)
        options = Sampling(MAX_TOKENS, seed=each, **sampling)
        scheduler.add(Request(each, prompt, options, logprob_options=logprobs))

    def run(num_steps: int) -> set[int]:
        """Returns the streams that gave tokens."""
        for _ in range(num_steps):
            engine.loop.step()
        return {output.id for output in scheduler.outputs.take().get(0, []) if output.tokens}

    while len(run(SETTLING_STEPS)) < num_streams:
        pass
    run(SETTLING_STEPS)
    times = []
    for _ in range(REPETITIONS):
        started = perf_counter()
        run(STEPS)
        times.append(1e3 * (perf_counter() - started) / STEPS)
    scheduler.abort(ids)
    while not scheduler.is_idle:
        run(1)
    return median(times)


def main(streams: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings, _ = read_settings([*flags, "--data-dir", folder], {})
        assert settings.model_path
        model, _ = read_model(settings.model_path, settings)
        draft = read_draft_model(model, settings)
        engine = build_engine(engine_config(settings, model, draft=draft))

        def draft_all(
            _: DraftPlanner, decodes: list[Sequence]
        ) -> tuple[dict[Sequence, list[int]], bool]:
            token = NO_TOKEN if draft else 0
            return {each: [token] * settings.draft_length for each in decodes}, draft is not None

        sizes = [int(size) for size in streams.split(",")]
        with patch.object(DraftPlanner, "choose", draft_all):
            for size in sizes:
                print(f"{size} streams: {step_milliseconds(engine, size):.2f} ms", flush=True)
        if settings.speculative_algorithm:
            return
        variants: dict[str, dict[str, Any]] = {
            "W12's sampling": {**WORKLOADS["W12"].decoding.params},
            "top_p 0.9": {"temperature": 0.7, "top_p": 0.9},
            "logprobs": {"logprobs": LogprobOptions()},
            "5 top logprobs": {"logprobs": LogprobOptions(top=5)},
        }
        for name, options in variants.items():
            milliseconds = step_milliseconds(engine, sizes[-1], **options)
            print(f"{sizes[-1]} streams with {name}: {milliseconds:.2f} ms", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
