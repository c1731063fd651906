"""Times steps on this device, so that the scheduler can tell which draft tokens pay."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from appliance.config.engine import DraftCosts
from appliance.engine.memory_plan import MemoryPlan
from appliance.kernels.download import Fence
from appliance.kernels.interface import PADDING_SLOT
from appliance.protocol.plan import NO_TOKEN, Plan
from appliance.runner.model_runner import ModelRunner

# On a busy host a step that just fits a time slice would seem several times cheaper than one that
# does not, and no draft would ever seem to pay. Over many slices, both lose the same share.
_MIN_TIMED_SECONDS = 0.05


def time_each(
    works: list[Callable[[], object]],
    num_rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The seconds that each function takes: its mean over repeated calls, in its best round."""

    def mean_seconds(work: Callable[[], object]) -> float:
        started = clock()
        num_calls = 0
        while True:
            work()
            num_calls += 1
            seconds = clock() - started
            if seconds >= _MIN_TIMED_SECONDS:
                return seconds / num_calls

    rounds = [[mean_seconds(work) for work in works] for _ in range(num_rounds)]
    return [min(times) for times in zip(*rounds, strict=True)]


def measure_draft_costs(runner: ModelRunner, memory: MemoryPlan, draft_length: int) -> DraftCosts:
    """Times steps of padding. It must run before any request."""
    max_rows = memory.step.draft_rows
    drafter = runner.drafter

    def step(plan: Plan) -> None:
        finish_forward = runner.forward(plan, lambda: None)
        runner.sample(finish_forward(), None)

    def update(plan: Plan) -> None:
        assert drafter
        drafter.update(plan, len(plan.slots) + len(runner.stage.graphs.sizes.padding(plan)))

    def propose(plan: Plan) -> None:
        assert drafter
        plan.draft_tokens = {row: [NO_TOKEN] * draft_length for row in range(len(plan.slots))}
        drafter.propose(plan)

    powers_of_two = {min(1 << power, max_rows) for power in range(max_rows.bit_length() + 1)}
    step_seconds = _seconds_by_rows(step, sorted(powers_of_two), memory.device)
    update_seconds = token_seconds = [0.0] * len(step_seconds)
    if drafter:
        update_seconds = _seconds_by_rows(update, [1, max_rows], memory.device)
        propose_seconds = _seconds_by_rows(propose, [1, max_rows], memory.device)
        token_seconds = [seconds / draft_length for seconds in propose_seconds]
    # A step of one row reads the weights, and KV is read at the same rate.
    kv_token_bytes = memory.kv_bytes / memory.max_total_tokens
    return DraftCosts(
        step=step_seconds,
        drafter_update=update_seconds,
        draft_token=token_seconds,
        kv_token=step_seconds[1] * kv_token_bytes / memory.weight_bytes,
    )


def _seconds_by_rows(
    work: Callable[[Plan], object], timed_sizes: list[int], device: torch.device
) -> list[float]:
    """The time of `work` for each number of rows up to the last size, interpolated."""

    def run_to_end(plan: Plan) -> None:
        work(plan)
        Fence(device).wait()

    plans = [
        Plan(slots=[PADDING_SLOT] * size, query_lens=[1] * size, seq_lens=[0] * size)
        for size in timed_sizes
    ]
    num_rounds = 3 if device.type == "cuda" else 2
    seconds = time_each([partial(run_to_end, plan) for plan in plans], num_rounds)
    # Noise only ever adds time, so no size is taken to cost more than a larger one.
    rising = np.minimum.accumulate(seconds[::-1])[::-1]
    return [float(each) for each in np.interp(range(timed_sizes[-1] + 1), timed_sizes, rising)]
