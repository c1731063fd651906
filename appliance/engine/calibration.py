"""Times steps on this device, so that the scheduler can pace prefills and choose draft tokens."""

import logging
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from appliance.config.engine import DraftCosts
from appliance.engine.memory_plan import MemoryPlan
from appliance.engine.pace import Pace, choose_pace
from appliance.engine.random_prompts import RandomPrompts
from appliance.kernels.download import Fence
from appliance.kernels.interface import PADDING_SLOT
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import NO_TOKEN, PAGE_SIZE, Plan
from appliance.runner.model_runner import ModelRunner
from appliance.runner.steps import PendingStep, Runner
from appliance.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)
# On a busy host a step that just fits a time slice would seem several times cheaper than one that
# does not, and no draft would ever seem to pay. Over many slices, both lose the same share.
_MIN_TIMED_SECONDS = 0.05
_PACED_DECODES = 64  # The rows that decode in the steps by which the pace is chosen.
_MAX_STEP_REPEATS = 4
_MAX_REPEAT_SECONDS = (
    0.2  # Of one size. A slow step is still run twice, since the first may compile.
)
_HEAD_START_CYCLES = 1 << 24  # About 10 ms.

# Launches a step, and returns it with the seconds that it takes.
StepTimer = Callable[[Callable[[], PendingStep]], tuple[PendingStep, float]]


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


def time_on_gpu(launch: Callable[[], PendingStep]) -> tuple[PendingStep, float]:
    """Times a step by the GPU's clock.

    The GPU first spins for a moment. So the host is ahead of it, as it is while steps overlap.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    pending = launch()
    end.record()
    end.synchronize()
    return pending, start.elapsed_time(end) / 1e3


def measure_pace(
    scheduler: Scheduler, runner: Runner, info: EngineInfo, timer: StepTimer = time_on_gpu
) -> Pace:
    """Times steps of random prompts. The scheduler must be idle, and must never serve requests."""
    prompts = RandomPrompts(info, generates=True)
    # The decodes leave most slots and pages to the prompts.
    num_pages = min([info.max_total_tokens, *info.group_tokens.values()]) // PAGE_SIZE
    num_decodes = max(min(_PACED_DECODES, info.max_running_requests // 2, num_pages // 8), 1)

    def launch(plan: Plan) -> PendingStep:
        finish_forward = runner.forward(plan, lambda: None)
        return runner.sample(finish_forward(), None)

    def run_once(num_tokens: int) -> float | None:
        requests = prompts.for_step(num_tokens, num_decodes)
        for request in requests:
            scheduler.add(request)
        plan = scheduler.plan()
        seconds = None
        if plan.slots:
            pending, seconds = timer(partial(launch, plan))
            scheduler.cache_prefills()
            scheduler.commit(pending.result())
        scheduler.abort(request.id for request in requests)  # Those that did not fit.
        scheduler.flush()
        return seconds if plan.num_tokens == num_tokens else None

    def step_seconds(num_tokens: int) -> float | None:
        times: list[float] = []
        while len(times) < _MAX_STEP_REPEATS:
            seconds = run_once(num_tokens)
            if seconds is None:
                return None
            times.append(seconds)
            if len(times) > 1 and len(times) * min(times) > _MAX_REPEAT_SECONDS:
                break
        log.debug("A step of %d tokens takes %.2f ms", num_tokens, 1e3 * min(times))
        return min(times)  # Noise only ever adds time.

    return choose_pace(step_seconds, num_decodes, info.chunked_prefill_size)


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
