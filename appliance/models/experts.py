"""Mixtures of experts: their parameters, their names in checkpoints, and the choice among them."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.config.model import ExpertsSpec
from appliance.kernels.interface import ExpertWeights, Kernels
from appliance.models.table import Named, WeightTable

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
    spec: ExpertsSpec
    router: Tensor  # [experts, hidden]
    router_bias: Tensor | None
    correction: Tensor | None  # Added to the scores for the choice, and not for the mix.
    shared_gate: Tensor | None  # [1, hidden]
    places: Tensor  # Where each expert of the model's lies in `weights`.
    weights: ExpertWeights

    def choose(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, both [tokens, chosen]."""
        spec, logits = self.spec, kernels.logits(x, self.router)
        logits = logits if self.router_bias is None else logits + self.router_bias
        scores = merits = logits.sigmoid() if spec.is_corrected else logits.softmax(1)
        if self.correction is not None:
            merits = scores + self.correction
        if spec.kept_groups < spec.groups:
            groups = merits.unflatten(1, (spec.groups, -1))
            best = groups.topk(2 if spec.is_corrected else 1).values.sum(2)
            barred = torch.ones_like(best, dtype=torch.bool)
            barred.scatter_(1, best.topk(spec.kept_groups).indices, False)
            merits = groups.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
        chosen = merits.topk(spec.chosen).indices
        shares = scores.gather(1, chosen)
        if spec.normalizes:
            shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
        return chosen, shares if spec.scale == 1 else shares * spec.scale


def new_experts(table: WeightTable, at: str, spec: ExpertsSpec, hidden: int) -> Experts:
    count, router = spec.count, table.weight(at + "gate", spec.count, hidden)
    ups = {f"{i}.{name}_proj": spec.width for i in range(count) for name in ("gate", "up")}
    downs = {f"{i}.down_proj": hidden for i in range(count)}
    up = table.linear(at + "experts.", hidden, ups, spec.bias)
    down = table.linear(at + "experts.", spec.width, downs, spec.bias)
    correction = None
    if spec.is_corrected:
        correction = table.named(at + "gate.e_score_correction_bias", count, dtype=torch.float32)
    return Experts(
        spec,
        router,
        table.named(at + "gate.bias", count) if spec.bias else None,
        correction,
        table.weight(at + "shared_expert_gate", 1, hidden) if spec.has_shared_gate else None,
        torch.arange(count, device=router.device),
        ExpertWeights(count, spec.width, up.weight, up.bias, down.weight, down.bias),
    )


def rename_experts(name: str) -> str:
    for theirs, ours in _SPELLINGS:
        name = name.replace(theirs, ours)
    return name


def expert_names(name: str, spec: ExpertsSpec | None) -> list[str]:
    """Those that `unstack_experts` gives, for 16-bit weights."""
    if not (spec and (found := _STACKED.fullmatch(name))):
        return [name]
    at, kinds, part = found.groups()
    modules = (f"{at}.{i}.{kind}_proj" for i in range(spec.count) for kind in kinds.split("_"))
    return [f"{module}.{part or 'weight'}" for module in modules]


def unstack_experts(name: str, tensor: Tensor, spec: ExpertsSpec | None) -> Named:
    """From one tensor for all experts to one for each. Any other tensor passes through."""
    found = _STACKED.fullmatch(name)
    if not (spec and found and tensor.ndim >= 2 and len(tensor) == spec.count):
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
