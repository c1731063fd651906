"""The step hook that keeps the engine's metrics and recent rates."""

import time
from collections import deque

from appliance.engine.costs import StepCost
from appliance.engine.metrics import EngineMetrics
from appliance.protocol.messages import Rates
from appliance.protocol.plan import REJECTED, Plan
from appliance.protocol.step_hook import RetiredStep, StepHook


class MovingSum:
    """A sum over the last so many seconds, on the clock of its caller."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._buckets: deque[list[int]] = deque(maxlen=seconds)  # [second, amount]

    def add(self, amount: int, now: float) -> None:
        if not self._buckets or self._buckets[-1][0] != int(now):
            self._buckets.append([int(now), 0])
        self._buckets[-1][1] += amount

    def total(self, now: float) -> int:
        return sum(amount for second, amount in self._buckets if second > int(now) - self._seconds)

    def per_second(self, now: float) -> float:
        return self.total(now) / (self._seconds - 1 + now % 1)


class Monitor(StepHook):
    """Counts each step in Prometheus's series, and in the rates that frontends are told."""

    def __init__(self, metrics: EngineMetrics, cost: StepCost) -> None:
        self._metrics = metrics
        self._cost = cost
        self._generated_tokens = MovingSum(10)
        self._preemptions = MovingSum(10)
        self._prompt_tokens = MovingSum(60)
        self._cached_tokens = MovingSum(60)
        self._decodes = MovingSum(60)
        self._accepted_drafts = MovingSum(60)
        self._total_decodes = 0
        self._total_accepted_drafts = 0
        self._last_retired_at = 0.0

    def rates(self) -> Rates:
        now = time.monotonic()
        return Rates(
            tokens_per_second=self._generated_tokens.per_second(now),
            cache_hit_rate=self._cached_tokens.total(now) / (self._prompt_tokens.total(now) or 1),
            preemptions=self._preemptions.total(now),
            accept_length=1 + self._accepted_drafts.total(now) / (self._decodes.total(now) or 1),
            overall_accept_length=1 + self._total_accepted_drafts / (self._total_decodes or 1),
        )

    def after_plan(self, plan: Plan) -> None:
        if plan.has_preempted:
            self._metrics.preemptions.inc()
            self._preemptions.add(1, time.monotonic())
        if plan.adapter_loads:
            self._metrics.adapters.copies.inc(len(plan.adapter_loads))

    def after_commit(self, step: RetiredStep) -> None:
        now = time.monotonic()
        self._count_step(step, now)
        self._count_drafts(step, now)
        self._generated_tokens.add(step.num_generated_tokens, now)
        for admission in step.plan.admissions:
            if not admission.is_resumed:
                self._prompt_tokens.add(len(admission.tokens), now)
                self._cached_tokens.add(admission.num_computed_tokens, now)
        self._last_retired_at = now

    def _count_step(self, step: RetiredStep, now: float) -> None:
        plan = step.plan
        num_tokens = plan.num_tokens
        metrics = self._metrics.steps[plan.kind]
        # A step that overlaps the one before it counts from that one's end.
        metrics.seconds.observe_many(now - max(step.planned_at, self._last_retired_at), 1)
        metrics.rows.observe_many(len(plan.slots) - plan.num_draft_tokens, 1)
        metrics.tokens.observe_many(num_tokens, 1)
        num_bytes, flops = self._cost.of(plan, num_tokens)
        metrics.bytes.inc(num_bytes)
        metrics.flops.inc(flops)
        metrics.passes[step.is_graphed].inc()

    def _count_drafts(self, step: RetiredStep, now: float) -> None:
        num_drafts = step.plan.num_draft_tokens
        num_decodes = step.plan.num_decode_rows - num_drafts
        self._decodes.add(num_decodes, now)
        self._total_decodes += num_decodes
        if num_drafts:
            num_accepted = num_drafts - step.result.tokens.count(REJECTED)
            self._accepted_drafts.add(num_accepted, now)
            self._total_accepted_drafts += num_accepted
            self._metrics.drafts.proposed.inc(num_drafts)
            self._metrics.drafts.accepted.inc(num_accepted)
