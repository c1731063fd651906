"""Counts the tokens that each expert slot gets, for expert balancing."""

import numpy as np
import torch
from torch import Tensor

from appliance.distributed.expert_map import ExpertMap, initial_expert_map, logical_to_physical
from appliance.kernels.download import download
from appliance.kernels.upload import upload


class ExpertLoads:
    """Counts a step's routed experts by slot. Tokens take an expert's copies in turn."""

    def __init__(self, step_experts: Tensor, num_experts: int, num_redundant: int) -> None:
        """Each pass fills `step_experts`, which is [tokens, layers, top_k]."""
        device = step_experts.device
        num_layers = step_experts.shape[1]
        slots = logical_to_physical(initial_expert_map(num_experts, num_redundant), num_experts)
        self._step_experts = step_experts
        self._num_slots = num_experts + num_redundant
        # [layers, experts, turns]
        self._slots = upload(np.stack([slots] * num_layers), device, np.int64)
        self._layers = torch.arange(num_layers, device=device)[:, None]

    def set_expert_map(self, layer: int, expert_map: ExpertMap) -> None:
        slots = logical_to_physical(expert_map, self._slots.shape[1])
        self._slots[layer] = upload(slots, self._slots.device, np.int64)

    def count(self, num_tokens: int) -> Tensor:
        """Returns [layers, slots] on the host, in which the rows of dense layers mean nothing."""
        turns = torch.arange(num_tokens, device=self._slots.device) % self._slots.shape[2]
        experts = self._step_experts[:num_tokens].long()
        slots = self._slots[self._layers, experts, turns[:, None, None]]
        by_layer = slots.transpose(0, 1).flatten(1)
        counts = by_layer.new_zeros(len(by_layer), self._num_slots, dtype=torch.int32)
        return download(counts.scatter_add_(1, by_layer, counts.new_ones(1).expand_as(by_layer)))
