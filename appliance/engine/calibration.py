"""Times steps on this device, so that the scheduler can tell which drafts pay."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from appliance.config.engine import DraftCosts
from appliance.kernels.interface import PADDING_SLOT
from appliance.protocol.plan import NO_TOKEN, Plan
from appliance.runner.runner import Runner
from appliance.runner.transfer import Fence


def measure_costs(runner: Runner, most_rows: int, length: int, kv_share: float) -> DraftCosts:
    """Before any request. `kv_share` is the bytes of a token's KV over those of the weights."""
    drafter, repeats = runner.drafter, 5 if runner.kv.is_cuda else 2

    def table(work: Callable[[Plan], object], sizes: list[int]) -> list[float]:
        def seconds(plan: Plan) -> float:
            started = time.perf_counter()
            work(plan)
            Fence(runner.kv.device).wait()
            return time.perf_counter() - started

        plans = [Plan([PADDING_SLOT] * rows, [1] * rows, [0] * rows) for rows in sizes]
        least = [min(seconds(plan) for _ in range(repeats)) for plan in plans]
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
