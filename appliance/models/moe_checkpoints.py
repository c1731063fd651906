"""The ways in which checkpoints name and stack their experts."""

import re

from torch import Tensor

from appliance.config.model import MoESpec
from appliance.models.weight_table import NamedTensors

_SPELLINGS = (
    (".block_sparse_moe.", ".mlp."),
    (".mlp.e_score_correction_bias", ".mlp.gate.e_score_correction_bias"),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(?:_(bias|blocks|scales))?")


def respell(name: str) -> str:
    """Returns a tensor's name with the MoE's modules called as `layers/moe.py` calls them."""
    for spelling, standard in _SPELLINGS:
        name = name.replace(spelling, standard)
    return name


def unstacked_names(name: str, spec: MoESpec | None) -> list[str]:
    """Returns the names that `unstack_experts` yields."""
    stacked = _STACKED.fullmatch(name)
    if not (spec and stacked):
        return [name]
    prefix, projections, suffix = stacked.groups()
    return [
        f"{prefix}.{expert}.{projection}_proj.{suffix or 'weight'}"
        for expert in range(spec.num_experts)
        for projection in projections.split("_")
    ]


def unstack_experts(name: str, tensor: Tensor, spec: MoESpec | None) -> NamedTensors:
    """Splits a tensor of all experts into one for each. Any other tensor passes through."""
    stacked = _STACKED.fullmatch(name)
    if not (spec and stacked and tensor.ndim >= 2 and len(tensor) == spec.num_experts):
        yield name, tensor
        return
    prefix, projections, suffix = stacked.groups()
    if not suffix:
        suffix = "weight"
        # Qwen3-VL's are [inputs, outputs] as published, and the other way as they are trained.
        width = spec.intermediate_size
        is_upright = (
            tensor.shape[-1] == width if projections == "down" else tensor.shape[1] == 2 * width
        )
        if spec.is_interleaved or (spec.may_be_transposed and not is_upright):
            tensor = tensor.mT
    for expert, rows in enumerate(tensor):
        if projections != "gate_up":
            yield f"{prefix}.{expert}.{projections}_proj.{suffix}", rows
        else:
            gate, up = (rows[::2], rows[1::2]) if spec.is_interleaved else rows.tensor_split(2)
            yield f"{prefix}.{expert}.gate_proj.{suffix}", gate
            yield f"{prefix}.{expert}.up_proj.{suffix}", up
