"""Times steps on this device, so that the scheduler can tell which drafts pay."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from appliance.config.engine import DraftCosts
from appliance.kernels.download import Fence
from appliance.kernels.interface import PADDING_SLOT
from appliance.protocol.plan import NO_TOKEN, Plan
from appliance.runner.model_runner import ModelRunner

# On a busy host a step that just fits a time slice would seem several times cheaper than one that
# does not, and no draft would ever seem to pay. Over many slices, both lose the same share.
_SPELL_SECONDS = 0.05


def time_each(
    works: list[Callable[[], object]], turns: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The seconds that a call takes, on average over a spell, in the best of its turns."""

    def spell(work: Callable[[], object]) -> float:
        started, calls = clock(), 0
        while (seconds := clock() - started) < _SPELL_SECONDS or not calls:
            work()
            calls += 1
        return seconds / calls

    rounds = [[spell(work) for work in works] for _ in range(turns)]
    return [min(times) for times in zip(*rounds, strict=True)]


def measure_costs(runner: ModelRunner, most_rows: int, length: int, kv_share: float) -> DraftCosts:
    """Before any request. `kv_share` is the bytes of a token's KV over those of the weights."""
    drafter, turns = runner.drafter, 3 if runner.kv.is_cuda else 2

    def table(work: Callable[[Plan], object], sizes: list[int]) -> list[float]:
        def finish(plan: Plan) -> None:
            work(plan)
            Fence(runner.kv.device).wait()

        plans = [Plan([PADDING_SLOT] * rows, [1] * rows, [0] * rows) for rows in sizes]
        least = time_each([partial(finish, plan) for plan in plans], turns)
        rising = np.minimum.accumulate(least[::-1])[::-1]  # Noise only ever adds time.
        return [*map(float, np.interp(range(most_rows + 1), sizes, rising))]

    def step(plan: Plan) -> None:
        runner.sample(runner.forward(plan, lambda: None)(), None)

    def feed(plan: Plan) -> None:
        assert drafter
        drafter.feed(plan, len(plan.slots) + len(runner.passes.padding(plan)))

    def propose(plan: Plan) -> None:
        assert drafter
        plan.chains = {row: [NO_TOKEN] * length for row in range(len(plan.slots))}
        drafter.propose(plan)

    steps = table(step, sorted({min(1 << i, most_rows) for i in range(most_rows.bit_length() + 1)}))
    feeds = levels = [0.0] * len(steps)
    if drafter:
        feeds, chains = map(partial(table, sizes=[1, most_rows]), (feed, propose))
        levels = [seconds / length for seconds in chains]
    return DraftCosts(steps, feeds, levels, steps[1] * kv_share)
