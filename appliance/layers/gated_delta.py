"""Qwen's gated delta net."""

import torch
from torch import Tensor

from appliance.config import recurrent_layout as layout
from appliance.config.recurrent import GatedDeltaSpec
from appliance.kernels.interface import Gating, Norm
from appliance.kernels.recurrent import ScanInputs
from appliance.layers.causal_conv import CausalConv
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mixer import Mixer
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters
from appliance.layers.scan import Scan


class GatedDeltaNet(Mixer):
    """Linear attention by the delta rule, whose heads are divided among the ranks."""

    def __init__(
        self, spec: GatedDeltaSpec, norm: InputNorm, params: Parameters, env: ModelEnv
    ) -> None:
        super().__init__(norm, params, env)
        hidden_size = env.model.hidden_size
        self.in_proj = Linear(layout.in_proj(spec, hidden_size), params, env)
        self._gates_proj = Linear(layout.delta_gates_proj(spec, hidden_size), params, env)
        self.out_proj = Linear(layout.out_proj(spec, hidden_size), params, env)
        self._conv = CausalConv(spec, params.child("conv1d"), has_bias=False)
        self._scan = Scan(spec, params)
        # Unlike the model's other norms, it adds nothing to its weight.
        self._output_norm = Norm(params.add("norm.weight", spec.scan.value_dim), env.model.norm_eps)
        self._gating: Gating = "norm, then sigmoid" if spec.has_sigmoid_gate else "norm, then silu"
        self._shape = layout.local_scan(spec.scan, params.parallel)
        self._orders = None
        if spec.has_fused_inputs:
            shape = self._shape
            sizes = [shape.key_size, shape.key_size, shape.value_size, shape.value_size]
            self._orders = [
                _order_by_part(each, shape.num_key_heads).to(params.device)
                for each in (sizes, [shape.num_heads] * 2)
            ]
        self._kernels = env.kernels

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        shape = self._shape
        head_gates = self._gates_proj.forward(normed, context)
        if self._orders:
            projected = projected.index_select(1, self._orders[0])
            head_gates = head_gates.index_select(1, self._orders[1])
        qkv, gate = projected.tensor_split([shape.input_size], dim=1)
        strengths, decays = head_gates.chunk(2, dim=1)
        inputs = ScanInputs(self._conv.forward(qkv, context), decays, strengths)
        out = self._scan.forward(inputs, context)
        return self._kernels.gated_norm(
            out, gate, self._output_norm, shape.value_dim, gating=self._gating
        )


def _order_by_part(sizes: list[int], num_key_heads: int) -> Tensor:
    """Returns the columns of each part in turn, where every key head has a share of each."""
    by_head = torch.arange(sum(sizes), dtype=torch.int32).view(num_key_heads, -1)
    parts = by_head.split_with_sizes([size // num_key_heads for size in sizes], dim=1)
    return torch.cat([part.flatten() for part in parts])
