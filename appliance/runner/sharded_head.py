"""The LM head under tensor parallelism, where each rank computes a shard of the logits."""

from torch import Tensor

from appliance.distributed.communicator import Communicator
from appliance.distributed.worker_links import Workers
from appliance.layers.lm_head import LMHead, join_logits
from appliance.protocol.workers import ComputeLogits
from appliance.runner.lora.device_adapters import DeviceAdapters


class ShardedHead:
    """One rank's part in computing logits. The ranks of the first pipeline stage each have one.

    Rank 0 broadcasts the rows that it wants logits for, and gathers the shards. So the other ranks
    need not know whether those are last tokens or a prompt's, or which stage they came from.
    """

    def __init__(
        self, head: LMHead, communicator: Communicator, adapters: DeviceAdapters, workers: Workers
    ) -> None:
        self._head = head
        self._communicator = communicator
        self._adapters = adapters
        self._workers = workers

    def compute_logits(self, hidden: Tensor, slots: list[int]) -> Tensor:
        """Returns [rows, vocabulary] on rank 0. `slots` has each row's, for its adapter."""
        task = ComputeLogits(slots)
        for rank in range(1, self._communicator.parallel.tp_size):
            self._workers.send(task, rank)
        shards = self._gather_shards(hidden.contiguous(), slots)
        return join_logits(shards, self._head.vocab_size)

    def follow(self, slots: list[int]) -> None:
        """Does a worker rank's part of what rank 0 has begun with `compute_logits`."""
        weight = self._head.weight
        hidden = weight.new_empty(len(slots), weight.shape[1])
        self._gather_shards(hidden, slots)

    def _gather_shards(self, hidden: Tensor, slots: list[int]) -> list[Tensor]:
        self._communicator.broadcast(hidden)
        shard = self._head.forward_shard(hidden, self._adapters.for_lm_head(slots))
        return self._communicator.gather(shard)
