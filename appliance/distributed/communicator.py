"""The collectives of one rank. With a single rank, each does nothing."""

import json
import os
from collections import deque
from datetime import timedelta
from itertools import count
from typing import Any

import torch
from torch import Tensor

from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.distributed.rendezvous import Rendezvous

_SENDER, _RECEIVER = 0, 1  # The ranks in the group of one hop between pipeline stages.


class Communicator:
    """One rank's process groups, on NCCL or on gloo. The engine's ranks have no other collectives.

    It uses only all-reduce, broadcast and gather, which both backends have for any device. Of
    those, only `all_reduce` is ever captured in a CUDA graph.
    """

    def __init__(
        self,
        device: torch.device,
        parallel: ParallelConfig = SINGLE_RANK,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """Blocks, if given a rendezvous, until all ranks have connected their groups."""
        self.device = device
        self.parallel = parallel
        self.allows_graphs = True
        self._store = rendezvous.store if rendezvous else None
        self._store_rounds = count()
        self._pending_sends: deque[Any] = deque()
        dist: Any = torch.distributed  # Its stubs lack most of this.
        self._sum = _on_current_stream(dist.AllreduceOptions())
        self._from_first_rank = _on_current_stream(dist.BroadcastOptions())
        self._to_first_rank = _on_current_stream(dist.GatherOptions())
        # A group is None where this rank would be alone in it.
        self._tp_group: Any = None  # The ranks of this pipeline stage.
        self._ep_group: Any = None  # Those of them with the same shard of different experts.
        self._from_previous_stage: Any = None
        self._to_next_stage: Any = None
        if rendezvous:
            self._connect(rendezvous)

    def all_reduce_min(self, *values: int) -> list[int]:
        """The least of each value, over all ranks. It goes through the store, and so is slow."""
        if not self._store:
            return list(values)
        key = f"min {next(self._store_rounds)}"
        self._store.set(f"{key} {self.parallel.rank}", json.dumps(values))
        ranks = range(self.parallel.world_size)
        by_rank = [json.loads(self._store.get(f"{key} {rank}")) for rank in ranks]
        return [min(column) for column in zip(*by_rank, strict=True)]

    def all_reduce_max(self, *values: int) -> list[int]:
        """The largest of each value, over all ranks."""
        return [-value for value in self.all_reduce_min(*(-value for value in values))]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` in place over the tensor-parallel ranks."""
        if self._tp_group:
            _wait(self._tp_group.allreduce([x], self._sum))
        return x

    def broadcast(self, x: Tensor) -> None:
        """Copies `x` from the first tensor-parallel rank to the others."""
        if self._tp_group:
            _wait(self._tp_group.broadcast([x], self._from_first_rank))

    def gather(self, x: Tensor) -> list[Tensor]:
        """Returns each tensor-parallel rank's `x` to the first of them, and none to the others."""
        if not self._tp_group:
            return [x]
        rank, size = self.parallel.tp
        parts = [] if rank else list(x.new_empty(size, *x.shape).unbind())
        _wait(self._tp_group.gather([parts] if parts else [], [x], self._to_first_rank))
        return parts

    def broadcast_expert(self, x: Tensor, source: int) -> None:
        """Copies `x` from one expert-parallel rank to the others."""
        self._ep_group.broadcast(x, source).wait()

    def receive(self, x: Tensor) -> None:
        """Fills `x` from the previous pipeline stage. Rank 0 hears from the last."""
        self._from_previous_stage.broadcast(x, _SENDER).wait()

    def send(self, x: Tensor) -> None:
        """Sends `x` to the next pipeline stage. It does not wait, so `x` must stay as it is."""
        while self._pending_sends and self._pending_sends[0].is_completed():
            self._pending_sends.popleft()
        if self._to_next_stage:
            self._pending_sends.append(self._to_next_stage.broadcast(x, _SENDER))

    def _connect(self, rendezvous: Rendezvous) -> None:
        """Makes the groups, in the same order on all ranks, since each blocks for its members."""
        parallel = self.parallel
        stage = parallel.pp_rank
        tp_rank = parallel.tp.rank
        # NCCL refuses two ranks on one GPU, and a CUDA graph cannot hold gloo's collectives.
        uses_nccl = self.device.type == "cuda" and not rendezvous.config.shares_gpu
        self.allows_graphs = uses_nccl or parallel.tp_size == 1  # No graph holds a hop.
        new_group = _new_nccl_group if uses_nccl else _new_gloo_group

        def connect(name: str, rank: int, size: int) -> Any:
            if size == 1:
                return None
            group = new_group(rendezvous, name, rank, size)
            # NCCL connects at a group's first use, which must not meet a step in flight.
            probe = torch.zeros(1, device=self.device)
            group.broadcast(probe, 0).wait()
            probe.item()
            return group

        self._tp_group = connect(f"stage {stage}", tp_rank, parallel.tp_size)
        if stage == 0:  # A gather has connections of its own.
            self.gather(torch.zeros(1, device=self.device))
        self._ep_group = connect(f"experts {stage} {parallel.moe_tp.rank}", *parallel.moe_ep)
        # A group for each hop: NCCL would run both directions between two ranks on one stream.
        # Only rank 0 needs the last stage's output, so only its ring is closed.
        is_ring = tp_rank == 0 and parallel.pp_size > 1
        num_hops = parallel.pp_size if is_ring else parallel.pp_size - 1
        for hop in range(num_hops):
            if hop == stage:
                self._to_next_stage = connect(f"hop {hop} {tp_rank}", _SENDER, 2)
            elif (hop + 1) % parallel.pp_size == stage:
                self._from_previous_stage = connect(f"hop {hop} {tp_rank}", _RECEIVER, 2)


def _on_current_stream(options: Any) -> Any:
    """Has NCCL launch a collective in line with the kernels around it, as torch's own calls do."""
    options.asyncOp = False
    return options


def _wait(work: Any) -> None:
    """Waits for gloo. On the current stream, NCCL returns nothing to wait for."""
    if work is not None:
        work.wait()


def _new_nccl_group(rendezvous: Rendezvous, name: str, rank: int, size: int) -> Any:
    dist: Any = torch.distributed  # Its stubs lack most of this.
    store = dist.PrefixStore(name, rendezvous.store)
    # Trainers' groups, which block, have the streams of the usual priority.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timedelta(seconds=rendezvous.config.timeout_seconds)
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _new_gloo_group(rendezvous: Rendezvous, name: str, rank: int, size: int) -> Any:
    dist: Any = torch.distributed  # Its stubs lack most of this.
    store = dist.PrefixStore(name, rendezvous.store)
    timeout = timedelta(seconds=rendezvous.config.timeout_seconds)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=rendezvous.local_host)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)
