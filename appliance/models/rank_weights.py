"""The weights of one rank among several."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.config.parallel import Place
from appliance.models.shards import cut, own_spec, owner, share_of
from appliance.models.table import WeightTable
from appliance.models.weights import Weights
from appliance.parallel.mesh import Mesh
from appliance.parallel.placement import Placement, first_placement


class RankWeights(Weights):
    def __init__(
        self,
        spec: DecoderSpec,
        dtype: torch.dtype,
        device: torch.device,
        generates: bool,
        tower: WeightTable | None,
        place: Place,
        checksum: Callable[[Tensor], int],
    ) -> None:
        super().__init__(spec, dtype, device, generates, tower, place)
        meta, experts = torch.device("meta"), spec.experts
        self.spec = spec
        self.place = place
        self.whole = Weights(spec, dtype, meta, generates, tower).table
        self.sums: dict[str, int] = {}  # Of the whole tensors that fall to it.
        self.placements: dict[int, Placement] = {  # Of all stages' layers.
            layer: first_placement(experts.count, place.redundant)
            for layer in range(spec.layers)
            if experts and spec.experts_of(layer)
        }
        self._parts = Weights(own_spec(spec, place), dtype, meta, generates).table
        self._checksum = checksum

    def wants(self, name: str) -> bool:
        """Rank 0 also reads what nobody knows, and so refuses it."""
        if not (own := self.own_name(name)):
            return False
        if (weight := f"{own.rpartition('.')[0]}.weight") in self.whole:
            return weight in self.table
        layer = owner(own)[0]
        is_known = layer is not None and layer < self.spec.layers
        return layer in self.place.layers(self.spec.layers) if is_known else not self.place.rank

    def part(self, name: str, whole: Tensor) -> Tensor | None:
        return self.part_for(self.place, name, whole) if name in self.table else None

    def part_for(self, place: Place, name: str, whole: Tensor) -> Tensor:
        return cut(self.spec, place, name, whole, self.part_shape(name))

    def part_shape(self, name: str) -> torch.Size:
        return self._parts.get(name, self.whole[name]).shape

    def holders(self, name: str) -> list[Place]:
        """The ranks that may have a part of it. Of some biases and norms, only a few do."""
        (layer, expert), places = owner(name), map(self.place.at, range(self.place.ranks))
        if layer is None and not name.startswith("model.norm."):
            return [self.place.at(0)]
        layer = self.spec.layers - 1 if layer is None else layer
        stage = [place for place in places if layer in place.layers(self.spec.layers)]
        if expert is None:
            return stage
        held = self.placements[layer].reshape(self.place.ep, -1)
        return [place for place in stage if expert in held[place.experts.number]]

    def loaded(self, name: str, whole: Tensor) -> None:
        own, (number, size) = self.table[name], share_of(name, self.place)
        if own.shape == whole.shape:
            self.sums[name] = self._checksum(own)
        elif zlib.crc32(name.encode()) % size == number:
            self.sums[name] = self._checksum(whole.to(own).contiguous())

    def move_experts(self, layer: int, experts: list[int], mesh: Mesh) -> None:
        """Every rank calls it at the same point, with no step in flight."""
        old, new = self.placements[layer], np.array(experts)
        self.placements[layer], layers = new, self.place.layers(self.spec.layers)
        if layer in layers and (mixture := self.stack.layers[layer - layers.start].experts):
            mixture.move(old, new, self.table, mesh)
