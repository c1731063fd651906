"""The weights of one rank among several."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import ExpertMap, initial_expert_map
from appliance.models.shards import cut, own_spec, owner, share_of
from appliance.models.table import WeightTable
from appliance.models.weights import Weights


class RankWeights(Weights):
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
        meta, experts = torch.device("meta"), spec.experts
        self.spec = spec
        self.parallel = parallel
        self.whole = Weights(spec, dtype, meta, generates, tower).table
        self.sums: dict[str, int] = {}  # Of the whole tensors that fall to it.
        self.expert_maps: dict[int, ExpertMap] = {  # Of all stages' layers.
            layer: initial_expert_map(experts.count, parallel.redundant)
            for layer in range(spec.layers)
            if experts and spec.experts_of(layer)
        }
        self._parts = Weights(own_spec(spec, parallel), dtype, meta, generates).table
        self._checksum = checksum

    def wants(self, name: str) -> bool:
        """Rank 0 also reads what nobody knows, and so refuses it."""
        if not (own := self.own_name(name)):
            return False
        if (weight := f"{own.rpartition('.')[0]}.weight") in self.whole:
            return weight in self.table
        layer = owner(own)[0]
        is_known = layer is not None and layer < self.spec.layers
        return (
            layer in self.parallel.layers(self.spec.layers) if is_known else not self.parallel.rank
        )

    def part(self, name: str, whole: Tensor) -> Tensor | None:
        return self.part_for(self.parallel, name, whole) if name in self.table else None

    def part_for(self, parallel: ParallelConfig, name: str, whole: Tensor) -> Tensor:
        return cut(self.spec, parallel, name, whole, self.part_shape(name))

    def part_shape(self, name: str) -> torch.Size:
        return self._parts.get(name, self.whole[name]).shape

    def holders(self, name: str) -> list[ParallelConfig]:
        """The ranks that may have a part of it. Of some biases and norms, only a few do."""
        (layer, expert), places = (
            owner(name),
            map(self.parallel.at, range(self.parallel.world_size)),
        )
        if layer is None and not name.startswith("model.norm."):
            return [self.parallel.at(0)]
        layer = self.spec.layers - 1 if layer is None else layer
        stage = [parallel for parallel in places if layer in parallel.layers(self.spec.layers)]
        if expert is None:
            return stage
        held = self.expert_maps[layer].reshape(self.parallel.ep_size, -1)
        return [parallel for parallel in stage if expert in held[parallel.experts.number]]

    def loaded(self, name: str, whole: Tensor) -> None:
        own, (number, size) = self.table[name], share_of(name, self.parallel)
        if own.shape == whole.shape:
            self.sums[name] = self._checksum(own)
        elif zlib.crc32(name.encode()) % size == number:
            self.sums[name] = self._checksum(whole.to(own).contiguous())

    def move_experts(self, layer: int, experts: list[int], communicator: Communicator) -> None:
        """Every rank calls it at the same point, with no step in flight."""
        old, new = self.expert_maps[layer], np.array(experts)
        self.expert_maps[layer], layers = new, self.parallel.layers(self.spec.layers)
        if layer in layers and (mixture := self.stack.layers[layer - layers.start].experts):
            mixture.move(old, new, self.table, communicator)
