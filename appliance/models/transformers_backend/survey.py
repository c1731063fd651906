"""A program that reads a config from its input, and prints the model's `BackendSpec`."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import _default_apply_gate

from appliance.config.linear import LinearModule, LinearSpec
from appliance.config.model import Activation, BackendSpec, MoESpec
from appliance.models.files.config_json import config_from_json

_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_IN_LAYER = re.compile(r"\.\d+(\.|$)")
# Routers are often read as a matrix and not called, and an expert sees only some of the tokens.
_LEFT_ALONE = re.compile(r"\.(gate|router|shared_expert_gate|experts)(\.|$)")


def survey(config: Any) -> BackendSpec:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    gemms: list[LinearSpec] = []
    experts = {}
    for name, module in model.named_modules():
        if _IN_LAYER.search(name):
            gemms += _gemms_of(name, module, config.hidden_size)
            if moe := _as_routed_experts(module, config):
                experts[name] = moe
    return BackendSpec(tuple(gemms), experts)


def _gemms_of(prefix: str, parent: nn.Module, hidden_size: int) -> Iterator[LinearSpec]:
    """Yields a module's linear layers that read or write hidden states, a row for each token."""
    linears = {
        name: child
        for name, child in parent.named_children()
        if type(child) is nn.Linear
        and hidden_size in child.weight.shape
        and not _LEFT_ALONE.search(f"{prefix}.{name}")
    }
    fused = [
        names
        for names in _FUSED
        if linears.keys() >= set(names)
        and len({(linears[name].in_features, linears[name].bias is None) for name in names}) == 1
    ]
    alone = [(name,) for name in linears if not any(name in names for names in fused)]
    for names in *fused, *alone:
        modules = tuple(
            LinearModule(f"{prefix}.{name}", linears[name].in_features, linears[name].out_features)
            for name in names
        )
        yield LinearSpec(modules, bias=linears[names[0]].bias is not None)


def _as_routed_experts(module: Any, config: Any) -> MoESpec | None:
    """Describes experts of the usual kind: stacked, gated, and with no bias or norm."""
    oddities = "has_bias", "is_transposed", "has_post_expert_norm"
    is_usual = (
        getattr(module, "has_gate", False)
        and module.is_concatenated
        and type(module)._apply_gate is _default_apply_gate
        and not any(getattr(module, name) for name in oddities)
        and dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}
        and module.down_proj.shape[1] == config.hidden_size
    )
    if not is_usual:
        return None
    num_experts, _, width = module.down_proj.shape
    top_k = getattr(config, "num_experts_per_tok", 1)
    x = torch.linspace(-4, 4, 17)
    known = {Activation("silu"): F.silu(x), Activation("gelu"): F.gelu(x, approximate="tanh")}
    for activation, expected in known.items():
        if torch.allclose(module.act_fn(x), expected, atol=1e-6):
            return MoESpec(num_experts, top_k, width, activation)
    return None


if __name__ == "__main__":
    print(msgspec.json.encode(survey(config_from_json(json.load(sys.stdin)))).decode())
