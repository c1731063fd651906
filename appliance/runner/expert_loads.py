"""Counts the tokens that each slot of an expert gets."""

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.parallel.placement import Placement, first_placement, slots_by_turn
from appliance.runner.transfer import download


class ExpertLoads:
    def __init__(self, routes: Tensor, experts: int, redundant: int) -> None:
        """Each pass fills `routes`, which is [tokens, layers, chosen]."""
        first, layers = slots_by_turn(first_placement(experts, redundant), experts), routes.shape[1]
        self._routes = routes
        self._width = experts + redundant
        # [layers, experts, turns]
        self._slots = upload(np.stack([first] * layers), routes.device, np.int64)
        self._layers = torch.arange(layers, device=routes.device)[:, None]

    def follow(self, layer: int, placement: Placement) -> None:
        slots = slots_by_turn(placement, self._slots.shape[1])
        self._slots[layer] = upload(slots, self._slots.device, np.int64)

    def count(self, tokens: int) -> Tensor:
        """[layers, slots] on the host, in which the rows of dense layers mean nothing."""
        turns = torch.arange(tokens, device=self._slots.device) % self._slots.shape[2]
        slots = self._slots[self._layers, self._routes[:tokens].long(), turns[:, None, None]]
        by_layer = slots.transpose(0, 1).flatten(1)
        counts = by_layer.new_zeros(len(by_layer), self._width, dtype=torch.int32)
        return download(counts.scatter_add_(1, by_layer, counts.new_ones(1).expand_as(by_layer)))
