"""What the engine tells of its steps: metrics, windowed rates, and SGLang's log lines."""

import logging
import time
from collections import Counter, deque

from appliance.config.model import ModelSpec
from appliance.config.telemetry import TelemetryConfig
from appliance.engine.costs import StepCost
from appliance.protocol.messages import EngineInfo, Load, Rates
from appliance.protocol.plan import REJECTED, Plan, StepResult
from appliance.telemetry.metrics import (
    STEP_KINDS,
    AdapterMetrics,
    DraftMetrics,
    StepMetrics,
    WeightMetrics,
    engine_labels,
    expert_move_counter,
    flashinfer_failure_counter,
    offload_page_counters,
    preemption_counter,
)

log = logging.getLogger(__name__)


class Window:
    """A sum over the last so many seconds, of the clock that it is given."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._buckets: deque[list[int]] = deque(maxlen=seconds)  # [second, amount]

    def add(self, amount: int, now: float) -> None:
        if not self._buckets or self._buckets[-1][0] != int(now):
            self._buckets.append([int(now), 0])
        self._buckets[-1][1] += amount

    def total(self, now: float) -> int:
        return sum(amount for second, amount in self._buckets if second > int(now) - self._seconds)

    def rate(self, now: float) -> float:
        return self.total(now) / (self._seconds - 1 + now % 1)


class Monitor:
    def __init__(
        self, config: TelemetryConfig, spec: ModelSpec, info: EngineInfo, replica: int
    ) -> None:
        labels = engine_labels(config, replica)
        self.tier_pages = offload_page_counters(config.model_name)
        self.expert_moves = expert_move_counter(config.model_name)
        self.adapters = AdapterMetrics(config.model_name)
        self.weights = WeightMetrics(config.model_name)
        flashinfer_failure_counter()  # The kernels count. This shows the series from the start.
        self._interval = config.decode_log_interval
        self._info = info
        self._cost = StepCost(spec, info)
        self._metrics = {kind: StepMetrics(labels, kind) for kind in STEP_KINDS}
        self._preemption_counter = preemption_counter(labels)
        self._generated, self._preempted = Window(10), Window(10)
        self._prompted, self._cached = Window(60), Window(60)
        self._drafts = DraftMetrics(config.model_name)
        self._decodes, self._accepted = Window(60), Window(60)
        self._all_decodes = self._all_accepted = 0
        self._retired_at = 0.0
        self._steps = 0
        self._unlogged: Counter[str] = Counter()
        self._prefill_due = 0
        self._decode_since = time.monotonic()

    def rates(self) -> Rates:
        now = time.monotonic()
        hit_rate = self._cached.total(now) / (self._prompted.total(now) or 1)
        return Rates(
            self._generated.rate(now),
            hit_rate,
            self._preempted.total(now),
            1 + self._accepted.total(now) / (self._decodes.total(now) or 1),
            1 + self._all_accepted / (self._all_decodes or 1),
        )

    def planned(self, plan: Plan) -> None:
        if plan.preempted:
            self._preemption_counter.inc()
            self._preempted.add(1, time.monotonic())
        if plan.restores:
            self.tier_pages["restored"].inc(len(plan.restores))
        if plan.loads:
            self.adapters.copies.inc(len(plan.loads))

    def retired(
        self, plan: Plan, launched_at: float, graphed: bool, generated: int, load: Load
    ) -> None:
        now, tokens, metrics = time.monotonic(), sum(plan.counts), self._metrics[plan.kind]
        if launched_at - self._retired_at > 1:  # After a rest, lines start afresh.
            self._prefill_due, self._decode_since, self._unlogged["generated"] = 0, launched_at, 0
        metrics.seconds.observe_many(now - max(launched_at, self._retired_at), 1)
        metrics.rows.observe_many(len(plan.slots) - plan.drafts, 1)
        metrics.tokens.observe_many(tokens, 1)
        size, flops = self._cost.of(plan, tokens)
        metrics.bytes.inc(size)
        metrics.flops.inc(flops)
        metrics.passes[graphed].inc()
        self._generated.add(generated, now)
        self._retired_at, self._steps = now, self._steps + 1
        unlogged = self._unlogged
        unlogged["generated"] += generated
        if plan.kind == "decode":
            unlogged["decode steps"] += 1
        else:
            fresh = [admission for admission in plan.admissions if not admission.resumed]
            cached = sum(admission.computed for admission in fresh)
            self._prompted.add(sum(len(admission.tokens) for admission in fresh), now)
            self._cached.add(cached, now)
            unlogged.update(sequences=len(fresh), new=tokens - plan.decode_rows, cached=cached)
        self._log(graphed, load, now)

    def verified(self, plan: Plan, result: StepResult) -> None:
        drafts = plan.drafts
        self._decodes.add(plan.decode_rows - drafts, self._retired_at)
        self._all_decodes += plan.decode_rows - drafts
        if drafts:
            accepted = drafts - result.tokens.count(REJECTED)
            self._accepted.add(accepted, self._retired_at)
            self._all_accepted += accepted
            self._drafts.proposed.inc(drafts)
            self._drafts.accepted.inc(accepted)

    def _log(self, graphed: bool, load: Load, now: float) -> None:
        """Each kind of line at most once in an interval, for all the steps since the last."""
        unlogged, usage = self._unlogged, load.usage(self._info)
        if unlogged["new"] and self._steps >= self._prefill_due:
            self._prefill_due = self._steps + self._interval
            counts = [unlogged.pop(name) for name in ("sequences", "new", "cached")]
            log.info(
                "Prefill batch. #new-seq: %d, #new-token: %d, #cached-token: %d, "
                "token usage: %.2f, #running-req: %d, #queue-req: %d",
                *counts, usage, load.running, load.waiting,
            )  # fmt: skip
        if unlogged["decode steps"] >= self._interval:
            rate = unlogged["generated"] / (now - self._decode_since)
            unlogged["decode steps"], unlogged["generated"], self._decode_since = 0, 0, now
            log.info(
                "Decode batch. #running-req: %d, #token: %d, token usage: %.2f, cuda graph: %s, "
                "gen throughput (token/s): %.2f, #queue-req: %d",
                load.running, load.kv_tokens_in_use, usage, graphed, rate, load.waiting,
            )  # fmt: skip
