"""The engine's one loop."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from torch import Tensor

from appliance.distributed.expert_balancer import ExpertBalancer
from appliance.engine.monitor import Monitor
from appliance.engine.profiler import Profiler
from appliance.grammar.store import GrammarStore
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import Plan, PrerequisiteError
from appliance.protocol.weights import Memory
from appliance.runner.encoder_runner import EncoderRunner
from appliance.runner.grammar_masks import TokenMasks
from appliance.runner.lora.adapter_store import AdapterStore
from appliance.runner.model_runner import ModelRunner
from appliance.runner.sleep import releasables
from appliance.runner.steps import Forward, PendingStep
from appliance.scheduler.scheduler import Scheduler
from appliance.weight_sync.registry import WeightRegistry


class Engine:
    """With a depth of 2, the host plans and launches a step while the device runs the last."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner | EncoderRunner,
        store: AdapterStore,
        grammars: GrammarStore,
        registry: WeightRegistry,
        depth: int,
        info: EngineInfo,
        profiler: Profiler,
        draft_weights: Iterable[Tensor] = (),
        stages: int = 1,
    ) -> None:
        self.scheduler = scheduler
        self.store = store
        self.grammars = grammars
        self.registry = registry
        self.table = registry.weights.tensors
        self.memories = releasables([*self.table.values(), *draft_weights], runner.scratch)
        self.trail: KVCacheEvents | None = None
        self.tiers: KVOffloader | None = None
        self.balancer: ExpertBalancer | None = None
        self.released: frozenset[Memory] = frozenset()
        self.info = info
        self.profiler = profiler
        self.monitor: Monitor | None = None  # None while it warms up.
        self.planned_at = 0.0
        self.runner = runner
        self._depth = depth
        self._stages = stages
        self._in_stages: deque[tuple[float, Callable[[], Forward]]] = deque()  # Not yet sampled.
        self._in_flight: deque[tuple[Plan, float, PendingStep]] = deque()

    def step(self, heartbeat: Callable[[], None] = lambda: None) -> bool:
        """Says whether there was work. `pulse` is called whenever a slow step makes progress."""
        if self.balancer and not self.scheduler.is_asleep:
            self.balancer.move_due(self.settle)
        if self.tiers:
            self.tiers.save()
        self.planned_at = time.monotonic()
        plan = self.scheduler.plan(self.planned_at)
        is_busy = bool(plan.slots or plan.preempted or self._in_flight or self._in_stages)
        self.runner.load_adapters(plan.loads)
        if self.monitor:
            self.monitor.planned(plan)
        if plan.slots:
            with self.profiler.step(plan):
                self._in_stages.append((self.planned_at, self.runner.forward(plan, heartbeat)))
                self._sample(keep=self._stages - 1)
            self._retire(keep=self._depth - 1)
        else:
            self._sample(keep=max(len(self._in_stages) - 1, 0))
            self._retire(keep=max(len(self._in_flight) - 1, 0))
        self.profiler.tick(self.scheduler.idle)
        return is_busy

    def settle(self) -> None:
        self._sample(keep=0)
        self._retire(keep=0)
        if self.tiers:
            self.tiers.settle()

    def _sample(self, keep: int) -> None:
        while len(self._in_stages) > keep:
            planned_at, complete = self._in_stages.popleft()
            plan = (forward := complete()).plan
            pending = self.runner.sample(
                forward, self._masks(forward) if plan.constrained_rows else None
            )
            self._in_flight.append((plan, planned_at, pending))

    def _masks(self, forward: Forward) -> TokenMasks:
        """Masks need the latest tokens. The device runs the forward pass meanwhile."""
        self._retire(keep=0)
        constrained_rows, drafts, index = forward.plan.constrained_rows, forward.drafts(), 0
        rows = [
            row + i for row, *_ in constrained_rows for i in range(1 + len(drafts.get(row, ())))
        ]
        masks = TokenMasks(rows, self.info.sampled_ids, self.runner.kv.device)
        for row, sequence_id, matcher in constrained_rows:
            try:
                matcher.fill(masks.words, index, drafts.get(row, []))
            except PrerequisiteError as error:
                self.scheduler.abort(sequence_id, error)
            index += 1 + len(drafts.get(row, ()))
        return masks

    def _retire(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            plan, launched_at, pending = self._in_flight.popleft()
            self.scheduler.publish()
            generated = self.scheduler.commit(result := pending.result())
            if self.balancer and result.expert_loads is not None:
                self.balancer.observe(result.expert_loads)
            if self.monitor:
                load = self.scheduler.load()
                self.monitor.retired(plan, launched_at, pending.graphed, generated, load)
                self.monitor.verified(plan, result)
