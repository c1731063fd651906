"""Expert-parallel load balancing (EPLB), and the recorder of the experts' loads."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from prometheus_client import Counter

from appliance.config.errors import first_line
from appliance.config.model import DecoderSpec
from appliance.config.parallel import BalanceConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import initial_expert_map, rebalance
from appliance.distributed.worker_links import wait_for_all
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol.commands import RefusedError
from appliance.protocol.messages import BALANCE_WINDOWS
from appliance.protocol.step_hook import RetiredStep, StepHook
from appliance.protocol.workers import MoveExperts
from appliance.runner.expert_loads import ExpertLoads
from appliance.weight_sync.global_weights import GlobalWeights

_MAX_RECORDED_STEPS = 1000


class _DueLayer(NamedTuple):
    """A layer that waits to be rebalanced, with the tokens that each of its experts has had."""

    layer: int
    expert_tokens: NDArray[np.int64]


class ExpertBalancer(StepHook):
    """The step hook that measures how evenly the ranks are loaded, and moves experts to even it.

    A step's balance is the ranks' mean load over the highest, averaged over the MoE layers.
    """

    def __init__(
        self,
        config: BalanceConfig,
        spec: DecoderSpec,
        *,
        global_weights: GlobalWeights,
        loads: ExpertLoads,
        communicator: Communicator,
        replica: int,
        move_counter: Counter,
    ) -> None:
        assert spec.moe
        self._config = config
        self._global_weights = global_weights
        self._loads = loads
        self._communicator = communicator
        self._replica = replica
        self._move_counter = move_counter
        self._moe_layers = spec.moe_layers
        self._ep_size = communicator.parallel.ep_size

        num_experts = spec.moe.num_experts
        expert_map = initial_expert_map(num_experts, communicator.parallel.num_redundant_experts)
        self._expert_maps = np.tile(expert_map, (spec.num_layers, 1))
        # [layers, experts], since the last decision on whether to rebalance.
        self._expert_tokens = np.zeros((spec.num_layers, num_experts), np.int64)
        self._num_steps = 0
        self._step_balances: deque[float] = deque(maxlen=max(BALANCE_WINDOWS))
        self._due_layers: deque[_DueLayer] = deque()
        self._recorded_steps: deque[NDArray[np.int32]] = deque(maxlen=_MAX_RECORDED_STEPS)
        self._is_recording = False

    @property
    def balance(self) -> tuple[float, ...]:
        """The mean balance of the last steps, for each length in `BALANCE_WINDOWS`."""
        balances = self._step_balances or [1.0]
        return tuple(fmean(islice(reversed(balances), steps)) for steps in BALANCE_WINDOWS)

    def after_commit(self, step: RetiredStep) -> None:
        if step.result.expert_loads is not None:
            self._count_step(step.result.expert_loads)
            self._schedule_rebalancing()

    def before_plan(self, drain: Callable[[], None]) -> None:
        """Rebalances one layer at a time, so that the pause is short.

        A staged update has shards for the experts where they are now, and so puts this off. The
        loop never waits for the lock, since its holder may be waiting for other ranks.
        """
        lock = self._global_weights.expert_map_lock
        if not self._due_layers or not lock.acquire(blocking=False):
            return
        try:
            if not self._global_weights.has_open_stagings:
                self._rebalance(self._due_layers.popleft(), drain)
        finally:
            lock.release()

    def record(self, action: str) -> list[str]:
        """Starts, stops or dumps the recording. Returns the names of the files that it wrote."""
        if action == "dump":
            return [self._dump().name]
        if action == "start":
            self._recorded_steps.clear()
        self._is_recording = action == "start"
        return []

    def _count_step(self, slot_tokens: NDArray[np.int32]) -> None:
        """Adds one step's tokens, given as [layers, expert slots]."""
        layers = np.array(self._moe_layers)
        by_slot = slot_tokens[layers]
        by_rank = by_slot.reshape(len(layers), self._ep_size, -1).sum(axis=2)
        self._step_balances.append(float((by_rank.mean(axis=1) / by_rank.max(axis=1)).mean()))

        # One bincount sums the copies of each expert, for all layers at once.
        totals = self._expert_tokens
        flat_indices = layers[:, None] * totals.shape[1] + self._expert_maps[layers]
        flat_counts = np.bincount(flat_indices.flatten(), by_slot.flatten(), totals.size)
        by_expert = flat_counts.astype(np.int32).reshape(totals.shape)
        totals += by_expert
        if self._is_recording:
            self._recorded_steps.append(by_expert)
        self._num_steps += 1

    def _schedule_rebalancing(self) -> None:
        interval = self._config.interval
        if not interval or self._num_steps % interval != 0 or self._due_layers:
            return
        if self.balance[-1] <= self._config.threshold:
            for layer in self._moe_layers:
                self._due_layers.append(_DueLayer(layer, self._expert_tokens[layer].copy()))
        self._expert_tokens[:] = 0

    def _rebalance(self, due: _DueLayer, drain: Callable[[], None]) -> None:
        old_map = self._expert_maps[due.layer]
        new_map = rebalance(old_map, due.expert_tokens, self._ep_size)
        num_moves = np.count_nonzero(old_map != new_map)
        if not num_moves:
            return
        weights = self._global_weights.weights
        assert isinstance(weights, ShardedWeights)
        drain()
        task = MoveExperts(due.layer, new_map.tolist())
        worker_moves = self._global_weights.workers.submit_all(task)  # All ranks must take part.
        weights.move_experts(task.layer, task.expert_map, self._communicator)
        wait_for_all(worker_moves)
        self._expert_maps[due.layer] = new_map
        self._loads.set_expert_map(due.layer, new_map)
        self._move_counter.inc(int(num_moves))

    def _dump(self) -> Path:
        """Writes the recorded steps in the format of SGLang's recorder, and forgets them."""
        counts = np.array(self._recorded_steps, np.int32).reshape(-1, *self._expert_tokens.shape)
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
        self._recorded_steps.clear()
        return path
