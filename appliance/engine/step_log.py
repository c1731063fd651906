"""The step hook that writes SGLang's "Prefill batch" and "Decode batch" log lines."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from appliance.protocol.messages import EngineInfo, Load
from appliance.protocol.step_hook import RetiredStep, StepHook

log = logging.getLogger(__name__)
_IDLE_SECONDS = 1  # After so long without a step, the lines start afresh.


@dataclass(slots=True)
class _Prefills:
    """The prefills since their last line."""

    num_sequences: int = 0
    num_new_tokens: int = 0
    num_cached_tokens: int = 0


@dataclass(slots=True)
class _Decodes:
    """The decode steps since their last line."""

    since: float
    num_steps: int = 0
    num_generated_tokens: int = 0


class StepLog(StepHook):
    """Writes each kind of line at most once in `interval` steps, for all steps since the last."""

    def __init__(
        self, interval: int, info: Callable[[], EngineInfo], load: Callable[[], Load]
    ) -> None:
        self._interval = interval
        self._info = info
        self._load = load
        self._prefills = _Prefills()
        self._decodes = _Decodes(since=time.monotonic())
        self._num_steps = 0
        self._next_prefill_line = 0  # The step from which one may be written.
        self._last_retired_at = 0.0

    def after_commit(self, step: RetiredStep) -> None:
        plan = step.plan
        if step.planned_at - self._last_retired_at > _IDLE_SECONDS:
            self._next_prefill_line = 0
            self._decodes = _Decodes(since=step.planned_at, num_steps=self._decodes.num_steps)
        self._last_retired_at = time.monotonic()
        self._num_steps += 1
        self._decodes.num_generated_tokens += step.num_generated_tokens
        if plan.kind == "decode":
            self._decodes.num_steps += 1
        else:
            new = [admission for admission in plan.admissions if not admission.is_resumed]
            self._prefills.num_sequences += len(new)
            self._prefills.num_new_tokens += plan.num_tokens - plan.num_decode_rows
            self._prefills.num_cached_tokens += sum(each.num_computed_tokens for each in new)
        if self._prefills.num_new_tokens and self._num_steps >= self._next_prefill_line:
            self._log_prefills()
        if self._decodes.num_steps >= self._interval:
            self._log_decodes(step)

    def _log_prefills(self) -> None:
        load = self._load()
        log.info(
            "Prefill batch. #new-seq: %d, #new-token: %d, #cached-token: %d, "
            "token usage: %.2f, #running-req: %d, #queue-req: %d",
            self._prefills.num_sequences,
            self._prefills.num_new_tokens,
            self._prefills.num_cached_tokens,
            load.usage(self._info()),
            load.running,
            load.waiting,
        )
        self._prefills = _Prefills()
        self._next_prefill_line = self._num_steps + self._interval

    def _log_decodes(self, step: RetiredStep) -> None:
        load = self._load()
        now = self._last_retired_at
        log.info(
            "Decode batch. #running-req: %d, #token: %d, token usage: %.2f, cuda graph: %s, "
            "gen throughput (token/s): %.2f, #queue-req: %d",
            load.running,
            load.kv_tokens_in_use,
            load.usage(self._info()),
            step.is_graphed,
            self._decodes.num_generated_tokens / (now - self._decodes.since),
            load.waiting,
        )
        self._decodes = _Decodes(since=now)
