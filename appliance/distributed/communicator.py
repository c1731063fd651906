"""The collectives of one rank. With one rank, each does nothing."""

import json
import os
from collections import deque
from datetime import timedelta
from itertools import count
from typing import Any

import torch
from torch import Tensor

from appliance.config.parallel import SINGLE_RANK, ParallelConfig, RendezvousConfig
from appliance.distributed.rendezvous import Rendezvous


class Communicator:
    """NCCL and gloo take the same calls: sums and broadcasts, which both have for any device."""

    def __init__(self, device: torch.device, parallel: ParallelConfig = SINGLE_RANK) -> None:
        self.device = device
        self.parallel = parallel
        self.allows_graphs = True
        self._store: Any = None
        self._stage: Any = None  # The ranks with the same layers.
        self._experts: Any = None  # Those of them with the same part of different experts.
        self._inbound: Any = None
        self._outbound: Any = None
        self._sending: deque[Any] = deque()
        self._rounds = count()

    def join(self, gathered: Rendezvous, rendezvous: RendezvousConfig) -> None:
        parallel, self._store = self.parallel, gathered.store
        (column, tp_size), stage, dist = parallel.mlp, parallel.pp_rank, _distributed()
        is_nccl = self.device.type == "cuda" and not rendezvous.shares_gpu
        self.allows_graphs, timeout = is_nccl, timedelta(seconds=rendezvous.seconds)

        def connect(name: str, rank: int, size: int) -> Any:
            store = dist.PrefixStore(name, gathered.store)
            if is_nccl:  # Trainers' groups, which block, have the streams of the usual priority.
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                options._timeout = timeout
                return dist.ProcessGroupNCCL(store, rank, size, options)
            if os.environ.get("GLOO_SOCKET_IFNAME"):
                return dist.ProcessGroupGloo(store, rank, size, timeout)
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=gathered.host)]
            options._timeout = timeout
            return dist.ProcessGroupGloo(store, rank, size, options)

        def group(name: str, rank: int, size: int) -> Any:
            """Used once now: NCCL connects at a first use, which must not meet a step in flight."""
            if size == 1:
                return None
            (made := connect(name, rank, size)).broadcast(
                one := torch.zeros(1, device=self.device), 0
            ).wait()
            one.item()
            return made

        self._stage = group(f"stage {stage}", column, tp_size)
        self._experts = group(f"experts {stage} {parallel.expert_width.number}", *parallel.experts)
        # A group for each hop: NCCL would run both directions between two ranks on one stream.
        for hop in range(
            parallel.pp_size if column == 0 and parallel.pp_size > 1 else parallel.pp_size - 1
        ):
            if hop == stage:
                self._outbound = group(f"hop {hop} {column}", 0, 2)
            elif (hop + 1) % parallel.pp_size == stage:
                self._inbound = group(f"hop {hop} {column}", 1, 2)

    def all_reduce_min(self, *values: int) -> list[int]:
        """Of each value, over all ranks."""
        if not self._store:
            return [*values]
        name = f"least {next(self._rounds)}"
        self._store.set(f"{name} {self.parallel.rank}", json.dumps(values))
        rows = [
            json.loads(self._store.get(f"{name} {rank}"))
            for rank in range(self.parallel.world_size)
        ]
        return [*map(min, zip(*rows, strict=True))]

    def all_reduce_max(self, *values: int) -> list[int]:
        """The largest of each value, over all ranks."""
        return [-value for value in self.all_reduce_min(*(-value for value in values))]

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place, over the stage's ranks."""
        if self._stage:
            self._stage.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> None:
        """From the stage's first rank to its others."""
        if self._stage:
            self._stage.broadcast(x, 0).wait()

    def broadcast_expert(self, x: Tensor, source: int) -> None:
        self._experts.broadcast(x, source).wait()

    def receive(self, x: Tensor) -> None:
        """From the stage before. Rank 0 hears from the last."""
        self._inbound.broadcast(x, 0).wait()

    def send(self, x: Tensor) -> None:
        """It does not wait, so `x` must stay as it is."""
        while self._sending and self._sending[0].is_completed():
            self._sending.popleft()
        if self._outbound:
            self._sending.append(self._outbound.broadcast(x, 0))


def _distributed() -> Any:
    return torch.distributed  # Its stubs lack most of what we use.
