"""The weights of one rank among several."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.layout import local_spec
from appliance.config.model import DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import ExpertMap, initial_expert_map
from appliance.models.shards import cut, owner, paste, share_of
from appliance.models.weight_table import WeightTable
from appliance.models.weights import Weights


class ShardedWeights(Weights):
    def __init__(
        self,
        spec: DecoderSpec,
        dtype: torch.dtype,
        device: torch.device,
        generates: bool,
        tower: WeightTable | None,
        parallel: ParallelConfig,
        checksum: Callable[[Tensor], int],
    ) -> None:
        super().__init__(spec, dtype, device, generates, tower, parallel)
        meta, experts = torch.device("meta"), spec.moe
        self.spec = spec
        self.parallel = parallel
        self.global_tensors = Weights(spec, dtype, meta, generates, tower).tensors
        self.checksums: dict[str, int] = {}  # Of the whole tensors that fall to it.
        self.expert_maps: dict[int, ExpertMap] = {  # Of all stages' layers.
            layer: initial_expert_map(experts.num_experts, parallel.redundant)
            for layer in spec.moe_layers
            if experts
        }
        self._parts = Weights(local_spec(spec, parallel), dtype, meta, generates).tensors
        self._checksum = checksum

    def should_load(self, name: str) -> bool:
        """Rank 0 also reads what nobody knows, and so refuses it."""
        if not (own := self.table_name(name)):
            return False
        if (weight := f"{own.rpartition('.')[0]}.weight") in self.global_tensors:
            return weight in self.tensors
        layer = owner(own)[0]
        is_known = layer is not None and layer < self.spec.num_layers
        return (
            layer in self.parallel.layers(self.spec.num_layers)
            if is_known
            else not self.parallel.rank
        )

    def local_shard(self, name: str, whole: Tensor) -> Tensor | None:
        return self.shard_for(self.parallel, name, whole) if name in self.tensors else None

    def shard_for(self, parallel: ParallelConfig, name: str, whole: Tensor) -> Tensor:
        return cut(self.spec, parallel, name, whole, self.shard_shape(name))

    def write_shard(self, parallel: ParallelConfig, name: str, whole: Tensor, part: Tensor) -> None:
        paste(self.spec, parallel, name, whole, part)

    def shard_shape(self, name: str) -> torch.Size:
        return self._parts.get(name, self.global_tensors[name]).shape

    def ranks_holding(self, name: str) -> list[ParallelConfig]:
        """The ranks that may have a part of it. Of some biases and norms, only a few do."""
        (layer, expert), places = (
            owner(name),
            map(self.parallel.at, range(self.parallel.world_size)),
        )
        if layer is None and not name.startswith("model.norm."):
            return [self.parallel.at(0)]
        layer = self.spec.num_layers - 1 if layer is None else layer
        stage = [parallel for parallel in places if layer in parallel.layers(self.spec.num_layers)]
        if expert is None:
            return stage
        held = self.expert_maps[layer].reshape(self.parallel.ep_size, -1)
        return [parallel for parallel in stage if expert in held[parallel.experts.number]]

    def on_loaded(self, name: str, whole: Tensor) -> None:
        own, (number, size) = self.tensors[name], share_of(name, self.parallel)
        if own.shape == whole.shape:
            self.checksums[name] = self._checksum(own)
        elif zlib.crc32(name.encode()) % size == number:
            self.checksums[name] = self._checksum(whole.to(own).contiguous())

    def move_experts(self, layer: int, experts: list[int], communicator: Communicator) -> None:
        """Every rank calls it at the same point, with no step in flight."""
        old, new = self.expert_maps[layer], np.array(experts)
        self.expert_maps[layer], layers = new, self.parallel.layers(self.spec.num_layers)
        if layer in layers and (mixture := self.stack.layers[layer - layers.start].experts):
            mixture.move(old, new, self.tensors, communicator)
