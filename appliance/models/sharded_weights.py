"""The weight table of one rank among several."""

import zlib
from collections.abc import Callable

import numpy as np
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.sharding import rank_in, shard_shape
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import ExpertMap, initial_expert_map
from appliance.layers.parameters import Parameters, Placement
from appliance.layers.routed_experts import RoutedExperts, local_experts
from appliance.layers.shards import take_shard, write_shard
from appliance.models.decoder_weights import DecoderWeights, layer_of
from appliance.models.weight_table import WeightTable


class ShardedWeights(DecoderWeights):
    """A rank's shards, and where every shard of the model lies, as the layers declared it."""

    def __init__(
        self,
        spec: DecoderSpec,
        params: Parameters,
        *,
        global_params: Parameters,
        routed_experts: dict[int, RoutedExperts],
        checksum: Callable[[Tensor], int],
        generates: bool,
        tower: WeightTable | None,
    ) -> None:
        """`global_params` are those of the same model on a single rank, with no data."""
        super().__init__(spec, params, generates=generates, tower=tower)
        self.parallel = params.parallel
        self.global_params = global_params
        self.global_tensors = global_params.tensors | (tower.tensors if tower else {})
        # The checksums of whole tensors, for those that `on_loaded` assigns to this rank.
        self.checksums: dict[str, int] = {}
        self._checksum = checksum
        self._routed_experts = routed_experts
        self._expert_maps: dict[int, ExpertMap] = {}  # By layer, of all pipeline stages.
        if spec.moe:
            initial = initial_expert_map(spec.moe.num_experts, self.parallel.num_redundant_experts)
            self._expert_maps = dict.fromkeys(spec.moe_layers, initial)

    def should_load(self, name: str) -> bool:
        table_name = self.table_name(name)
        if not table_name:
            return False
        # A quantized module's tensors have other names in the checkpoint than in the table.
        module_weight = f"{table_name.rpartition('.')[0]}.weight"
        if module_weight in self.global_tensors:
            return module_weight in self.tensors
        layer = layer_of(table_name)
        if layer is not None and layer < self.spec.num_layers and not self._ngrams_of(table_name):
            return layer in self.parallel.stage_layers(self.spec.num_layers)
        return self.parallel.rank == 0  # Rank 0 reads what belongs nowhere, and so refuses it.

    def local_shard(self, name: str, tensor: Tensor) -> Tensor | None:
        return self.shard_for(self.parallel, name, tensor) if name in self.tensors else None

    def shard_for(self, parallel: ParallelConfig, name: str, tensor: Tensor) -> Tensor:
        """Returns any rank's shard of one of the model's tensors."""
        return take_shard(tensor, self._placement(name).sharding, parallel)

    def write_shard(
        self, parallel: ParallelConfig, name: str, tensor: Tensor, shard: Tensor
    ) -> None:
        """Copies any rank's shard to where it lies in the whole `tensor`."""
        write_shard(tensor, shard, self._placement(name).sharding, parallel)

    def shard_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a tensor's shards, which is the same on all worker ranks."""
        shape = self.global_tensors[name].shape
        return shard_shape(shape, self._placement(name).sharding, self.parallel.with_rank(1))

    def ranks_holding(self, name: str) -> list[ParallelConfig]:
        """Returns the ranks that may have a shard. Of some biases and norms, only a few do."""
        layer, expert, sharding = self._placement(name)
        if layer is None:
            num_ranks = self.parallel.tp_size if sharding else 1
            return [self.parallel.with_rank(rank) for rank in range(num_ranks)]
        ranks = map(self.parallel.with_rank, range(self.parallel.world_size))
        stage = [rank for rank in ranks if layer in rank.stage_layers(self.spec.num_layers)]
        if expert is None:
            return stage
        return [rank for rank in stage if expert in local_experts(self._expert_maps[layer], rank)]

    def on_loaded(self, name: str, tensor: Tensor) -> None:
        """Takes the tensor's checksum. For a sharded one, a hash of its name picks the rank."""
        shard = self.tensors[name]
        sharding = self._placement(name).sharding
        if not sharding or shard.shape == tensor.shape:
            self.checksums[name] = self._checksum(shard)
            return
        rank, num_ranks = rank_in(sharding.group, self.parallel)
        if zlib.crc32(name.encode()) % num_ranks == rank:
            self.checksums[name] = self._checksum(tensor.to(shard).contiguous())

    def move_experts(self, layer: int, experts: list[int], communicator: Communicator) -> None:
        """Gives a layer a new expert map. All ranks call this together, with no step in flight."""
        old = self._expert_maps[layer]
        new = np.array(experts)
        self._expert_maps[layer] = new
        if layer in self._routed_experts:
            self._routed_experts[layer].move(old, new, communicator)

    def _placement(self, name: str) -> Placement:
        """Returns a tensor's placement. A tower's have none, and lie whole on rank 0."""
        return self.global_params.placements.get(name, Placement())
