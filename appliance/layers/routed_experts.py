"""The routed experts that one rank holds of one MoE layer."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from appliance.config import layout
from appliance.config.linear import LinearSpec
from appliance.config.model import MoESpec
from appliance.config.parallel import ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import ExpertMap, initial_expert_map, logical_to_physical
from appliance.kernels.interface import ExpertWeights, SharedOutput, as_bytes
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.parameters import Parameters


def local_experts(expert_map: ExpertMap, parallel: ParallelConfig) -> list[int]:
    """Returns the expert in each of the rank's slots."""
    by_rank = expert_map.reshape(parallel.ep_size, -1)
    return [int(expert) for expert in by_rank[parallel.moe_ep.rank]]


class RoutedExperts:
    """Experts stacked into two matrices, with a slot for each.

    Expert parallelism gives each rank some of the slots, and tensor parallelism a part of each
    expert's intermediate size. An expert map says which expert lies in which slot.
    """

    def __init__(self, spec: MoESpec, params: Parameters, env: ModelEnv) -> None:
        self._spec = spec
        self._params = params
        self._kernels = env.kernels
        expert_map = initial_expert_map(spec.num_experts, params.parallel.num_redundant_experts)
        experts = local_experts(expert_map, params.parallel)
        gate_up, down = layout.expert_linears(spec, env.model.hidden_size)
        self._gate_up = Linear(_for_each_expert(gate_up, experts), params, env)
        self._down = Linear(_for_each_expert(down, experts), params, env)
        # The tensors in each slot, by their names within an expert.
        self._slots = [self._tensors_of(expert) for expert in experts]
        self._slot_table = self._local_slots(expert_map).to(params.device)

    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, shared: SharedOutput | None
    ) -> Tensor:
        """Returns this rank's partial sum of the experts' outputs, plus the shared expert's."""
        weights = self._weights
        slots = self._slots_of(topk_ids) if weights.is_partial else topk_ids
        return self._gate_up.method.apply_moe(
            self._kernels, x, slots, topk_weights, weights, self._spec.activation, shared
        )

    def move(self, old: ExpertMap, new: ExpertMap, communicator: Communicator) -> None:
        """Moves the experts from one map's slots to another's, in place, so graphs stay valid."""
        parallel = communicator.parallel
        ep_rank = parallel.moe_ep.rank
        sizes = [tensor.nbytes for tensor in self._slots[0].values()]
        received = {}  # By slot. None is written until all have been read.
        for target in np.flatnonzero(old != new):
            source = np.flatnonzero(old == new[target])[0]
            source_rank, source_slot = divmod(int(source), len(self._slots))
            target_rank, target_slot = divmod(int(target), len(self._slots))
            if source_rank == ep_rank:
                data = torch.cat([*map(as_bytes, self._slots[source_slot].values())])
            else:
                data = self._slot_table.new_empty(sum(sizes), dtype=torch.uint8)
            communicator.broadcast_expert(data, source_rank)
            if target_rank == ep_rank:
                received[target_slot] = data.split_with_sizes(sizes)
        for slot, parts in received.items():
            for tensor, part in zip(self._slots[slot].values(), parts, strict=True):
                as_bytes(tensor).copy_(part)
        for name in self._named_tensors(old):
            del self._params.tensors[name]
        self._params.tensors.update(self._named_tensors(new))
        self._slot_table.copy_(self._local_slots(new))

    @cached_property
    def _weights(self) -> ExpertWeights:
        """The matrices as the kernels take them. First read after loading, which may repack."""
        parallel = self._params.parallel
        return ExpertWeights(
            count=len(self._slots),
            width=self._spec.intermediate_size // parallel.moe_tp.size,
            up=self._gate_up.weight,
            up_bias=self._gate_up.bias,
            down=self._down.weight,
            down_bias=self._down.bias,
            is_partial=parallel.ep_size > 1,
        )

    def _slots_of(self, topk_ids: Tensor) -> Tensor:
        """Returns the slot of each selected expert. Tokens take an expert's copies in turn."""
        num_turns = self._slot_table.shape[1]
        if num_turns == 1:
            return self._slot_table[topk_ids, 0]
        turns = torch.arange(len(topk_ids), device=topk_ids.device)[:, None] % num_turns
        return self._slot_table[topk_ids, turns]

    def _local_slots(self, expert_map: ExpertMap) -> Tensor:
        """Returns [experts, turns]: this rank's slot, or one past the last for another rank's."""
        num_slots = len(self._slots)
        first_slot = self._params.parallel.moe_ep.rank * num_slots
        slots = logical_to_physical(expert_map, self._spec.num_experts) - first_slot
        return torch.from_numpy(np.where((slots >= 0) & (slots < num_slots), slots, num_slots))

    def _tensors_of(self, expert: int) -> dict[str, Tensor]:
        prefix = f"{self._params.prefix}{expert}."
        tensors = self._params.by_expert[self._params.layer, expert]
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def _named_tensors(self, expert_map: ExpertMap) -> dict[str, Tensor]:
        """Returns the slots' tensors under the names that they have with this expert map."""
        experts = local_experts(expert_map, self._params.parallel)
        return {
            f"{self._params.prefix}{expert}.{name}": tensor
            for expert, slot in zip(experts, self._slots, strict=True)
            for name, tensor in slot.items()
        }


def _for_each_expert(spec: LinearSpec, experts: list[int]) -> LinearSpec:
    """Repeats one expert's modules for all of `experts`."""
    modules = tuple(
        module._replace(name=f"{expert}.{module.name}", expert=expert)
        for expert in experts
        for module in spec.modules
    )
    return LinearSpec(modules, spec.bias)
