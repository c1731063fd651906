"""Counts the tokens that each slot of an expert gets."""

import numpy as np
import torch
from torch import Tensor

from appliance.distributed.expert_map import ExpertMap, initial_expert_map, slots_by_turn
from appliance.kernels.download import download
from appliance.kernels.upload import upload


class ExpertLoads:
    def __init__(self, routed_experts: Tensor, experts: int, redundant: int) -> None:
        """Each pass fills `routes`, which is [tokens, layers, chosen]."""
        first, layers = (
            slots_by_turn(initial_expert_map(experts, redundant), experts),
            routed_experts.shape[1],
        )
        self._routed_experts = routed_experts
        self._width = experts + redundant
        # [layers, experts, turns]
        self._slots = upload(np.stack([first] * layers), routed_experts.device, np.int64)
        self._layers = torch.arange(layers, device=routed_experts.device)[:, None]

    def follow(self, layer: int, expert_map: ExpertMap) -> None:
        slots = slots_by_turn(expert_map, self._slots.shape[1])
        self._slots[layer] = upload(slots, self._slots.device, np.int64)

    def count(self, tokens: int) -> Tensor:
        """[layers, slots] on the host, in which the rows of dense layers mean nothing."""
        turns = torch.arange(tokens, device=self._slots.device) % self._slots.shape[2]
        slots = self._slots[
            self._layers, self._routed_experts[:tokens].long(), turns[:, None, None]
        ]
        by_layer = slots.transpose(0, 1).flatten(1)
        counts = by_layer.new_zeros(len(by_layer), self._width, dtype=torch.int32)
        return download(counts.scatter_add_(1, by_layer, counts.new_ones(1).expand_as(by_layer)))
