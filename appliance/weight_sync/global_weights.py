"""The model's tensors as one process would have them, whichever ranks hold their shards."""

import threading
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count

import msgspec
import torch
from torch import Tensor

from appliance.distributed.worker_links import Workers, wait_for_all
from appliance.kernels.download import from_bytes, to_bytes
from appliance.models.sharded_weights import ShardedWeights
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.protocol.workers import (
    CommitStagings,
    DescribeRank,
    DropStagings,
    OpenStaging,
    PutShard,
    RankDescription,
    ReadShard,
)
from appliance.weight_sync.checksum import tensor_checksum
from appliance.weight_sync.staging import StagedTensor, Staging, StagingKernel, value_after_commit


class GlobalWeights:
    """Rank 0's view of the weights of all ranks.

    Rank 0 reads all files of an update and sends the worker ranks their shards, so that those need
    not see the files.
    """

    def __init__(
        self, weights: WeightTable, workers: Workers, kernel: StagingKernel | None = None
    ) -> None:
        self.weights = weights
        self.workers = workers
        # Experts change ranks only under this lock, and only while no staging is open.
        self.expert_map_lock = threading.Lock()
        self.worker_descriptions = msgspec.convert(
            workers.call_all(DescribeRank()), list[RankDescription]
        )
        self._kernel = kernel
        self._sharded = weights if isinstance(weights, ShardedWeights) else None
        self._staging_ids = count(1)
        self._open_staging_ids: set[int] = set()
        # No rank has a sharded tensor in one piece later, so its checksum is taken as it is loaded.
        self._loaded_checksums = dict(self._sharded.checksums) if self._sharded else {}
        for description in self.worker_descriptions:
            self._loaded_checksums |= description.checksums

    @property
    def has_open_stagings(self) -> bool:
        return bool(self._open_staging_ids)

    def initial_checksums(self) -> dict[str, int]:
        """The checksum of each tensor. These hold only until the first commit."""
        known = self._loaded_checksums
        return {
            name: known[name] if name in known else tensor_checksum(self.weights.tensors[name])
            for name in self.weights.global_tensors
        }

    def assign(self, name: str, tensor: Tensor) -> None:
        """Overwrites a tensor on all ranks with no staging, which is safe only at the start."""
        expected = self.weights.global_tensors[name]
        if tensor.shape != expected.shape:
            raise RefusedError(f"{name} has another shape than the model's")
        shard = self.weights.local_shard(name, tensor)
        if shard is not None:
            self.weights.tensors[name].copy_(shard)
        if self._sharded:
            on_device = tensor.to(self.weights.device, expected.dtype).contiguous()
            self._loaded_checksums[name] = tensor_checksum(on_device)
            self._send_shards(None, name, tensor)

    def read(
        self, name: str, staged: Mapping[str, StagedTensor], num_rows: int | None = None
    ) -> Tensor:
        """A copy of a tensor on the host, as it would be after a commit of `staged`."""
        sharded = self._sharded
        if not sharded:
            return value_after_commit(self.weights.tensors[name][:num_rows], staged.get(name))
        tensor = torch.empty_like(sharded.global_tensors[name], device="cpu")
        with self.expert_map_lock:
            for parallel in sharded.ranks_holding(name):
                shard = self._read_shard(parallel.rank, name, staged.get(name))
                if shard is not None:
                    sharded.write_shard(parallel, name, tensor, shard)
        return tensor[:num_rows]

    def new_staging(self, kv_pool: Tensor, *, is_broadcast: bool) -> Staging:
        """An empty staging. It sends shards on, unless each rank gets the broadcasts itself."""
        staging_id = next(self._staging_ids)
        sends_shards = self._sharded and not is_broadcast
        return Staging(
            self.weights,
            kv_pool,
            staging_id=staging_id,
            kernel=self._kernel,
            on_put=partial(self._send_shards, staging_id) if sends_shards else None,
        )

    def open(self, staging: Staging) -> None:
        """Opens a staging on the worker ranks. It must have its pages, since they use the same."""
        with self.expert_map_lock:
            self._open_staging_ids.add(staging.id)
        self.workers.send(OpenStaging(staging.id, staging.pages))

    def commit(self, staged: Mapping[str, StagedTensor], stagings: Iterable[Staging]) -> None:
        """Copies the staged tensors into the weights in place, on all ranks at once."""
        commits = self.workers.submit_all(CommitStagings([staging.id for staging in stagings]))
        for name in staged.keys() & self.weights.tensors.keys():
            staged[name].write(self.weights.tensors[name])
        wait_for_all(commits)

    def drop(self, stagings: Iterable[Staging]) -> None:
        """Has the worker ranks forget those of these stagings that are open."""
        ids = [staging.id for staging in stagings if staging.id in self._open_staging_ids]
        if ids:
            self.workers.send(DropStagings(ids))
            self._open_staging_ids.difference_update(ids)

    def _read_shard(self, rank: int, name: str, staged: StagedTensor | None) -> Tensor | None:
        """One rank's shard, or None if that rank has no part of the tensor."""
        sharded = self._sharded
        assert sharded
        if rank == 0:
            live = sharded.tensors.get(name)
            return None if live is None else value_after_commit(live, staged)
        task = ReadShard(name, staged.staging_id if staged else None)
        data = self.workers.submit(task, rank).result()
        if not data:
            return None
        return from_bytes(data, sharded.global_tensors[name].dtype).view(sharded.shard_shape(name))

    def _send_shards(self, staging_id: int | None, name: str, tensor: Tensor) -> None:
        sharded = self._sharded
        assert sharded
        tensor = tensor.to(sharded.global_tensors[name].dtype)
        puts = []
        for parallel in sharded.ranks_holding(name):
            if parallel.rank != 0:
                data = to_bytes(sharded.shard_for(parallel, name, tensor))
                puts.append(self.workers.submit(PutShard(staging_id, name, data), parallel.rank))
        wait_for_all(puts)
