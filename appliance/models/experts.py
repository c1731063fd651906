"""Mixtures of experts: their parameters, their names in checkpoints, and the choice among them."""

import re
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import MoESpec
from appliance.config.parallel import ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_map import ExpertMap, initial_expert_map, slots_by_turn
from appliance.kernels.interface import ExpertWeights, Kernels, as_bytes
from appliance.models.weight_table import Named, WeightTable

_SPELLINGS = (
    (".block_sparse_moe.", ".mlp."),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:_(bias|blocks|scales))?")


@dataclass(frozen=True, slots=True)
class Experts:
    spec: MoESpec
    router: Tensor  # [experts, hidden]
    router_bias: Tensor | None
    correction: Tensor | None  # Added to the scores for the choice, and not for the mix.
    shared_gate: Tensor | None  # [1, hidden]
    places: Tensor  # [experts, turns]: the slot in `weights`; one past the last if it is elsewhere.
    weights: ExpertWeights
    prefix: str  # Of the experts' names.
    slots: list[dict[str, Tensor]]  # The tensors of each, by the rest of their names.

    def locate(self, chosen: Tensor) -> Tensor:
        if not self.weights.is_partial:
            return chosen
        if (turns := self.places.shape[1]) == 1:
            return self.places[chosen, 0]
        return self.places[chosen, torch.arange(len(chosen), device=chosen.device)[:, None] % turns]

    def move(
        self, old: ExpertMap, new: ExpertMap, table: dict[str, Tensor], communicator: Communicator
    ) -> None:
        """In place, so that graphs stay valid."""
        size, (rank, _), arrivals = len(self.slots), communicator.parallel.experts, {}
        sizes = [tensor.nbytes for tensor in self.slots[0].values()]
        for target in np.flatnonzero(old != new):
            source = np.flatnonzero(old == new[target])[0]
            if source // size == rank:
                data = torch.cat([*map(as_bytes, self.slots[source % size].values())])
            else:
                data = self.places.new_empty(sum(sizes), dtype=torch.uint8)
            communicator.broadcast_expert(data, int(source // size))
            if target // size == rank:
                arrivals[target % size] = data.split_with_sizes(sizes)
        for slot, parts in arrivals.items():
            for tensor, part in zip(self.slots[slot].values(), parts, strict=True):
                as_bytes(tensor).copy_(part)
        for name in self._names(old, communicator.parallel):
            del table[name]
        table.update(self._names(new, communicator.parallel))
        self.places.copy_(_own_places(new, self.spec.num_experts, communicator.parallel))

    def _names(self, expert_map: ExpertMap, parallel: ParallelConfig) -> dict[str, Tensor]:
        held = zip(_held(expert_map, parallel), self.slots, strict=True)
        return {f"{self.prefix}{i}.{name}": t for i, slot in held for name, t in slot.items()}

    def choose(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, both [tokens, chosen]."""
        logits = kernels.logits(x, self.router)
        logits = logits if self.router_bias is None else logits + self.router_bias
        return kernels.select_experts(logits, self.correction, self.spec)


def new_experts(
    table: WeightTable, at: str, spec: MoESpec, hidden: int, parallel: ParallelConfig
) -> Experts:
    count, router, prefix = (
        spec.num_experts,
        table.weight(at + "gate", spec.num_experts, hidden),
        at + "experts.",
    )
    expert_map, before = initial_expert_map(count, parallel.redundant), len(table.tensors)
    slots: dict[int, dict[str, Tensor]] = {expert: {} for expert in _held(expert_map, parallel)}
    ups = {f"{i}.{name}_proj": spec.intermediate_size for i in slots for name in ("gate", "up")}
    downs = {f"{i}.down_proj": hidden for i in slots}
    up = table.linear(prefix, hidden, ups, spec.bias)
    down = table.linear(
        prefix, spec.intermediate_size, downs, spec.bias and not parallel.expert_width.number
    )
    for name, tensor in islice(table.tensors.items(), before, None):
        expert, _, rest = name.removeprefix(prefix).partition(".")
        slots[int(expert)][rest] = tensor
    correction = None
    if spec.has_correction_bias:
        correction = table.named(at + "gate.e_score_correction_bias", count, dtype=torch.float32)
    return Experts(
        spec,
        router,
        table.named(at + "gate.bias", count) if spec.bias else None,
        correction,
        table.weight(at + "shared_expert_gate", 1, hidden) if spec.has_shared_gate else None,
        _own_places(expert_map, count, parallel).to(router.device),
        ExpertWeights(
            len(slots),
            spec.intermediate_size,
            up.weight,
            up.bias,
            down.weight,
            down.bias,
            parallel.ep_size > 1,
        ),
        prefix,
        [*slots.values()],
    )


def _held(expert_map: ExpertMap, parallel: ParallelConfig) -> list[int]:
    return [*map(int, expert_map.reshape(parallel.ep_size, -1)[parallel.experts.number])]


def _own_places(expert_map: ExpertMap, count: int, parallel: ParallelConfig) -> Tensor:
    size = len(expert_map) // parallel.ep_size
    slots = slots_by_turn(expert_map, count) - parallel.experts.number * size
    return torch.from_numpy(np.where((slots >= 0) & (slots < size), slots, size))


def rename_experts(name: str) -> str:
    for theirs, ours in _SPELLINGS:
        name = name.replace(theirs, ours)
    return name


def expert_names(name: str, spec: MoESpec | None) -> list[str]:
    """Those that `unstack_experts` gives, for 16-bit weights."""
    if not (spec and (found := _STACKED.fullmatch(name))):
        return [name]
    at, kinds, part = found.groups()
    modules = (
        f"{at}.{i}.{kind}_proj" for i in range(spec.num_experts) for kind in kinds.split("_")
    )
    return [f"{module}.{part or 'weight'}" for module in modules]


def unstack_experts(name: str, tensor: Tensor, spec: MoESpec | None) -> Named:
    """From one tensor for all experts to one for each. Any other tensor passes through."""
    found = _STACKED.fullmatch(name)
    if not (spec and found and tensor.ndim >= 2 and len(tensor) == spec.num_experts):
        yield name, tensor
        return
    at, kind, part = found.groups()
    if part == "blocks":  # MXFP4: [experts, outputs, groups, 16 bytes].
        tensor, part = tensor.flatten(2), "weight"
    elif part == "scales":  # Powers of two.
        tensor = torch.exp2(tensor.float() - 127)
    elif not part:
        tensor, part = tensor.mT if spec.is_interleaved else tensor, "weight"
    for index, own in enumerate(tensor):
        if kind == "down":
            yield f"{at}.{index}.down_proj.{part}", own
        else:
            gate, up = (own[::2], own[1::2]) if spec.is_interleaved else own.tensor_split(2)
            yield f"{at}.{index}.gate_proj.{part}", gate
            yield f"{at}.{index}.up_proj.{part}", up
