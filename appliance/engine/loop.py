"""The engine's loop: plan a step, launch it, and retire an earlier one."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from appliance.engine.plan_timer import PlanTimer
from appliance.engine.profiler import Profiler
from appliance.protocol.plan import Plan, PrerequisiteError
from appliance.protocol.step_hook import RetiredStep, StepHook
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.steps import ForwardOutput, PendingStep, Runner
from appliance.scheduler.scheduler import Scheduler


class _Launched(NamedTuple):
    """A step whose forward pass is under way, perhaps in a later pipeline stage."""

    planned_at: float
    finish_forward: Callable[[], ForwardOutput]


class _Sampled(NamedTuple):
    """A step whose sampling is under way."""

    planned_at: float
    plan: Plan
    pending: PendingStep


class EngineLoop:
    """Keeps up to `depth` steps in flight.

    With two, the host plans and launches a step while the device runs the one before. With pipeline
    parallelism, each stage has a step of its own.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        *,
        profiler: Profiler,
        hooks: Sequence[StepHook],
        depth: int,
        pp_size: int,
    ) -> None:
        self.planned_at = 0.0  # The time of the last plan.
        self.timer = PlanTimer()
        self._scheduler = scheduler
        self._runner = runner
        self._profiler = profiler
        self._hooks = hooks
        self._depth = depth
        self._pp_size = pp_size
        self._launched: deque[_Launched] = deque()
        self._sampled: deque[_Sampled] = deque()

    def step(self, heartbeat: Callable[[], None] = lambda: None) -> bool:
        """Returns whether there was work. `heartbeat` is called as a slow step makes progress."""
        plan = self._plan()
        is_busy = bool(plan.slots or plan.has_preempted or self._sampled or self._launched)
        if plan.slots:
            with self._profiler.step(plan):
                finish_forward = self._runner.forward(plan, heartbeat)
                self._launched.append(_Launched(self.planned_at, finish_forward))
                self._sample(keep=self._pp_size - 1)
            self._retire(keep=self._depth - 1)
        else:  # Nothing can be launched until an earlier step has moved on.
            self._sample(keep=max(len(self._launched) - 1, 0))
            self._retire(keep=max(len(self._sampled) - 1, 0))
        if plan.encoder_budget:
            self._runner.encode_media(plan.encoder_budget)
        self._profiler.tick(is_idle=self._scheduler.is_idle)
        return is_busy or bool(plan.encoder_budget)

    def drain(self) -> None:
        """Retires all steps in flight."""
        self._sample(keep=0)
        self._retire(keep=0)
        for hook in self._hooks:
            hook.after_drain()

    def _plan(self) -> Plan:
        if not self._scheduler.gate.is_asleep:
            for hook in self._hooks:
                hook.before_plan(self.drain)
        self.planned_at = time.monotonic()
        plan = self._scheduler.plan(self.planned_at)
        self._runner.load_adapters(plan.adapter_loads)
        for hook in self._hooks:
            hook.after_plan(plan)
        return plan

    def _sample(self, keep: int) -> None:
        """Launches the sampling of all steps but the newest `keep`."""
        while len(self._launched) > keep:
            planned_at, finish_forward = self._launched.popleft()
            output = finish_forward()
            masks = self._grammar_masks(output) if output.plan.constrained_rows else None
            self._sampled.append(
                _Sampled(planned_at, output.plan, self._runner.sample(output, masks))
            )

    def _grammar_masks(self, output: ForwardOutput) -> GrammarMasks:
        """Fills the masks on the host, while the device runs the forward pass."""
        self._retire(keep=0)  # A matcher needs its sequence's latest token.
        drafts = output.draft_tokens()
        constrained_rows = output.plan.constrained_rows
        rows: list[int] = []
        for each in constrained_rows:
            rows += range(each.row, each.row + 1 + len(drafts.get(each.row, ())))
        masks = self._runner.new_grammar_masks(rows)
        index = 0
        for row, sequence_id, matcher in constrained_rows:
            own_drafts = drafts.get(row, [])
            try:
                matcher.fill(masks.words, index, own_drafts)
            except PrerequisiteError as error:
                self._scheduler.outputs.abort(sequence_id, error)
            index += 1 + len(own_drafts)
        return masks

    def _retire(self, keep: int) -> None:
        """Waits for the results of all steps but the newest `keep`, and commits them."""
        while len(self._sampled) > keep:
            planned_at, plan, pending = self._sampled.popleft()
            self._scheduler.cache_prefills()
            waited_from = time.monotonic()
            result = pending.result()
            if self._sampled:
                self.timer.note_retired(
                    plan,
                    self._sampled[-1].plan,
                    planned_at=self.planned_at,
                    waited_from=waited_from,
                    now=time.monotonic(),
                )
            else:
                self.timer.note_drained()
            num_generated_tokens = self._scheduler.commit(result)
            step = RetiredStep(
                plan=plan,
                result=result,
                planned_at=planned_at,
                is_graphed=pending.is_graphed,
                num_generated_tokens=num_generated_tokens,
            )
            for hook in self._hooks:
                hook.after_commit(step)
