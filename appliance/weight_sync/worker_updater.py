"""A worker rank's part in weight updates. Rank 0 checks and decides everything."""

from functools import partial

from msgspec.structs import replace
from torch import Tensor

from appliance.kernels.download import Fence, from_bytes, to_bytes
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import JoinGroup, LeaveGroup
from appliance.protocol.workers import (
    BackgroundWeightTask,
    CommitStagings,
    DropStagings,
    OpenStaging,
    OrderedWeightTask,
    PutShard,
    ReadShard,
    ReceiveShards,
)
from appliance.weight_sync.quantization import as_declared
from appliance.weight_sync.staging import Staging, combine, value_after_commit
from appliance.weight_sync.trainer_group import TrainerGroup


class WorkerUpdater:
    """Stages and commits one worker rank's shards, under the ids of rank 0's stagings."""

    def __init__(
        self, weights: ShardedWeights, kv_pool: Tensor, host_pages: HostPages | None
    ) -> None:
        self._weights = weights
        self._parallel = weights.parallel
        self._kv_pool = kv_pool
        self._host_pages = host_pages
        self._groups: dict[str, TrainerGroup] = {}
        self._stagings: dict[int, Staging] = {}

    def run_ordered(self, task: OrderedWeightTask) -> None:
        """Runs a task on the rank's main thread, between two steps."""
        match task:
            case OpenStaging(staging_id, pages):
                self._open_staging(staging_id, pages)
            case CommitStagings(staging_ids):
                self._commit(staging_ids)
            case DropStagings(staging_ids):
                self._drop(staging_ids)

    def run_background(self, task: BackgroundWeightTask) -> object:
        """Runs a task in a thread of its own, beside the steps."""
        match task:
            case JoinGroup():
                self._join_group(task)
            case LeaveGroup(name):
                self._leave_group(name)
            case PutShard():
                self._put_shard(task)
            case ReceiveShards():
                self._receive_shards(task)
            case ReadShard():
                return self._read_shard(task)
        return None

    def _open_staging(self, staging_id: int, pages: list[int]) -> None:
        staging = self._stagings[staging_id] = Staging(self._weights, self._kv_pool)
        # The pages come from the pool of DP-attention rank 0. The others stage in host memory.
        staging.borrow(pages if self._parallel.attn_dp_rank == 0 else [])
        # Other streams will write to the pages, so earlier saves and steps must be done with them.
        if self._host_pages:
            self._host_pages.wait()
        Fence(self._weights.device).wait()

    def _commit(self, staging_ids: list[int]) -> None:
        # A call that changes only the label opens no staging.
        stagings = [self._stagings[each] for each in staging_ids if each in self._stagings]
        for name, staged in combine(stagings).items():
            staged.write(self._weights.tensors[name])
        Fence(self._weights.device).wait()

    def _drop(self, staging_ids: list[int]) -> None:
        for staging_id in staging_ids:
            if staging := self._stagings.pop(staging_id, None):
                staging.give_up_pages()
        if self._weights.quantized_names:  # Their cells are being zeroed.
            Fence(self._weights.device).wait()

    def _join_group(self, task: JoinGroup) -> None:
        self._leave_group(task.name)  # One that has failed may still have the name.
        options = replace(task, rank_offset=task.rank_offset + self._parallel.rank)
        group = self._groups[task.name] = TrainerGroup(options, self._weights.device)
        group.join()

    def _leave_group(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _put_shard(self, task: PutShard) -> None:
        target = self._weights.tensors.get(task.name)
        if target is None:
            return
        shard = from_bytes(task.data, target.dtype).view(target.shape)
        if task.staging_id is None:
            target.copy_(shard)
        else:
            self._stagings[task.staging_id].put_shard(task.name, shard)

    def _receive_shards(self, task: ReceiveShards) -> None:
        group = self._groups.get(task.broadcast.group)
        if not group:
            raise RefusedError(f"there is no group {task.broadcast.group!r}")
        put = partial(self._stage_own_shard, self._stagings[task.staging_id])
        group.receive(task.broadcast, task.max_bytes, put)

    def _stage_own_shard(
        self, staging: Staging, checkpoint_name: str, checkpoint_tensor: Tensor
    ) -> None:
        """Skips a tensor with a wrong name or shape, which rank 0 refuses."""
        weights = self._weights
        for table_name, tensor in weights.table_tensors(checkpoint_name, checkpoint_tensor):
            name = staging.untied_name(table_name)
            if name in weights.tensors and tensor.shape == weights.global_tensors[name].shape:
                # A matrix is quantized whole, since a row's scale covers all ranks' columns.
                for part_name, part in as_declared(weights, name, tensor).items():
                    staging.put_shard(part_name, weights.shard_for(self._parallel, part_name, part))

    def _read_shard(self, task: ReadShard) -> object:
        staged = None
        if task.staging_id is not None:
            staged = self._stagings[task.staging_id].tensors.get(task.name)
        live = self._weights.tensors.get(task.name)
        return None if live is None else to_bytes(value_after_commit(live, staged))
