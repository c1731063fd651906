"""The model's tensors as one process would have them, whichever ranks hold their parts."""

import threading
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count

import msgspec
import torch
from torch import Tensor

from appliance.distributed.worker_links import Workers, answers
from appliance.kernels.download import from_bytes, to_bytes
from appliance.models.sharded_weights import ShardedWeights
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.protocol.workers import (
    CommitStagings,
    Describe,
    Description,
    DropStagings,
    OpenStaging,
    PutPart,
    ReadPart,
)
from appliance.weight_sync.checksum import tensor_sum
from appliance.weight_sync.staging import Staged, Staging, Stash


class GlobalWeights:
    """Rank 0 reads all files, and sends the others their parts. So they need none of them."""

    def __init__(self, weights: WeightTable, workers: Workers, stash: Stash | None = None) -> None:
        self._stash = stash
        self.weights = weights
        self.workers = workers
        self.lock = threading.Lock()  # Experts move under it, and only with no staging open.
        self.open_stagings: set[int] = set()
        self._divided = weights if isinstance(weights, ShardedWeights) else None
        self._numbers = count(1)
        self.descriptions = msgspec.convert(workers.ask(Describe()), list[Description])
        if self._divided:
            self._divided.checksums |= {
                n: s for one in self.descriptions for n, s in one.sums.items()
            }

    def sums(self) -> dict[str, int]:
        """Before any commit."""
        known, table = self._divided.checksums if self._divided else {}, self.weights.tensors
        return {
            n: known[n] if n in known else tensor_sum(table[n]) for n in self.weights.global_tensors
        }

    def assign(self, name: str, whole: Tensor) -> None:
        """At the start, with no staging."""
        like = self.weights.global_tensors[name]
        if whole.shape != like.shape:
            raise RefusedError(f"{name} has another shape than the model's")
        if (part := self.weights.local_shard(name, whole)) is not None:
            self.weights.tensors[name].copy_(part)
        if self._divided:
            on_device = whole.to(self.weights.device, like.dtype).contiguous()
            self._divided.checksums[name] = tensor_sum(on_device)
            self._forward(None, name, whole)

    def value(self, name: str, staged: Mapping[str, Staged], rows: int | None = None) -> Tensor:
        """A copy on the host, as it would be after a commit."""
        if not (divided := self._divided):
            return own_value(self.weights.tensors[name][:rows], staged.get(name))
        whole = torch.empty_like(divided.global_tensors[name], device="cpu")
        task = ReadPart(name, staged[name].staging if name in staged else None)
        with self.lock:
            for parallel in divided.ranks_holding(name):
                if not parallel.rank and name in divided.tensors:
                    part = own_value(divided.tensors[name], staged.get(name))
                elif parallel.rank and (data := self.workers.start(task, parallel.rank).result()):
                    part = from_bytes(data, whole.dtype).view(divided.shard_shape(name))
                else:
                    continue
                divided.write_shard(parallel, name, whole, part)
        return whole[:rows]

    def new_staging(self, kv: Tensor, is_broadcast: bool) -> Staging:
        """Each rank gets a trainer's broadcasts itself."""
        staging = Staging(self.weights, kv, next(self._numbers), self._stash)
        if self._divided and not is_broadcast:
            staging.on_put = partial(self._forward, staging.number)
        return staging

    def open(self, staging: Staging) -> None:
        """Once it has its pages, which the other ranks use too."""
        with self.lock:
            self.open_stagings.add(staging.number)
        self.workers.tell(OpenStaging(staging.number, staging.pages))

    def commit(self, staged: Mapping[str, Staged], stagings: Iterable[Staging]) -> None:
        others = self.workers.start_all(CommitStagings([s.number for s in stagings]))
        for name in staged.keys() & self.weights.tensors.keys():
            staged[name].write(self.weights.tensors[name])
        answers(others)

    def drop(self, stagings: Iterable[Staging]) -> None:
        if numbers := [s.number for s in stagings if s.number in self.open_stagings]:
            self.workers.tell(DropStagings(numbers))
            self.open_stagings.difference_update(numbers)

    def _forward(self, staging: int | None, name: str, whole: Tensor) -> None:
        divided = self._divided
        assert divided
        whole, sent = whole.to(divided.global_tensors[name].dtype), []
        for parallel in divided.ranks_holding(name):
            if parallel.rank:
                task = PutPart(staging, name, to_bytes(divided.shard_for(parallel, name, whole)))
                sent.append(self.workers.start(task, parallel.rank))
        answers(sent)


def own_value(live: Tensor, staged: Staged | None) -> Tensor:
    if staged:
        staged.write(live := torch.empty_like(live))
    return live.to("cpu", copy=True)
