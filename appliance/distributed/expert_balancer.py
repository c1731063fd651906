"""Watches how evenly the ranks' experts are loaded, records it, and moves experts to even it."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from prometheus_client import Counter

from appliance.config.errors import first_line
from appliance.config.model import DecoderSpec
from appliance.config.parallel import BalanceConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import initial_expert_map, rebalance
from appliance.distributed.worker_links import answers
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol.commands import RefusedError
from appliance.protocol.messages import BALANCE_WINDOWS
from appliance.protocol.step_hook import RetiredStep, StepHook
from appliance.protocol.workers import MoveExperts
from appliance.runner.expert_loads import ExpertLoads
from appliance.weight_sync.global_weights import GlobalWeights

_RECORDED_STEPS = 1000


class ExpertBalancer(StepHook):
    """A step's balance is the ranks' mean load over the highest, averaged over the layers."""

    def __init__(
        self,
        config: BalanceConfig,
        spec: DecoderSpec,
        whole: GlobalWeights,
        loads: ExpertLoads,
        communicator: Communicator,
        replica: int,
        move_counter: Counter,
    ) -> None:
        assert spec.moe
        self._move_counter = move_counter
        self._config = config
        self._whole = whole
        self._loads = loads
        self._communicator = communicator
        self._replica = replica
        self._layers = spec.moe_layers
        first = initial_expert_map(spec.moe.num_experts, communicator.parallel.redundant)
        self._placements = np.tile(first, (spec.num_layers, 1))
        self._totals = np.zeros((spec.num_layers, spec.moe.num_experts), np.int64)  # Of this round.
        self._steps = 0
        self._balances: deque[float] = deque(maxlen=max(BALANCE_WINDOWS))
        self._due: deque[tuple[int, NDArray[np.int64]]] = deque()  # Layers, with their totals.
        self._recorded: deque[NDArray[np.int32]] = deque(maxlen=_RECORDED_STEPS)
        self._is_recording = False

    @property
    def balance(self) -> tuple[float, ...]:
        balances = self._balances or [1.0]
        return tuple(fmean(islice(reversed(balances), steps)) for steps in BALANCE_WINDOWS)

    def after_commit(self, step: RetiredStep) -> None:
        if step.result.expert_loads is not None:
            self._observe(step.result.expert_loads)

    def _observe(self, by_slot: NDArray[np.int32]) -> None:
        """One step's tokens, as [layers, slots]."""
        layers, own = np.array(self._layers), by_slot[self._layers]
        by_rank = own.reshape(len(layers), self._communicator.parallel.ep_size, -1).sum(2)
        self._balances.append(float((by_rank.mean(1) / by_rank.max(1)).mean()))
        cells = layers[:, None] * self._totals.shape[1] + self._placements[layers]
        by_expert = np.bincount(cells.flatten(), own.flatten(), self._totals.size)
        self._totals += (counts := by_expert.astype(np.int32).reshape(self._totals.shape))
        if self._is_recording:
            self._recorded.append(counts)
        self._steps += 1
        if self._config.interval and not self._steps % self._config.interval and not self._due:
            if self.balance[-1] <= self._config.threshold:
                self._due += [(layer, self._totals[layer].copy()) for layer in self._layers]
            self._totals[:] = 0

    def before_plan(self, drain: Callable[[], None]) -> None:
        """Moves one layer's experts, so that the pause is short. An open update puts it off."""
        whole, weights = self._whole, self._whole.weights
        if not self._due or not whole.lock.acquire(blocking=False):
            return
        try:
            if whole.open_stagings:
                return
            layer, totals = self._due.popleft()
            old = self._placements[layer]
            new = rebalance(old, totals, self._communicator.parallel.ep_size)
            if moved := int((old != new).sum()):
                assert isinstance(weights, ShardedWeights)
                drain()
                others = whole.workers.start_all(MoveExperts(layer, new.tolist()))
                weights.move_experts(layer, new.tolist(), self._communicator)
                answers(others)
                self._placements[layer] = new
                self._loads.set_expert_map(layer, new)
                self._move_counter.inc(moved)
        finally:
            whole.lock.release()

    def record(self, action: str) -> list[str]:
        if action != "dump":
            if action == "start":
                self._recorded.clear()
            self._is_recording = action == "start"
            return []
        counts = np.array(self._recorded, np.int32).reshape(-1, *self._totals.shape)
        folder = Path(self._config.folder)
        path = folder / f"expert_distribution_recorder_{time.time()}_{self._replica}.pt"
        content = {
            "rank": 0,
            "logical_count": torch.from_numpy(counts),
            "average_utilization_rate_over_window": self.balance[-1],
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(content, path)
        except (OSError, RuntimeError) as error:
            with suppress(OSError):
                path.unlink()
            raise RefusedError(f"cannot write the dump: {first_line(error)}") from None
        self._recorded.clear()
        return [path.name]
