"""Qwen's gated delta net."""

import math

import torch
from torch import Tensor

from appliance.config import recurrent_layout as layout
from appliance.config.linear import LinearSpec
from appliance.config.recurrent import GatedDeltaSpec, ScanShape
from appliance.kernels.interface import Gating, Norm
from appliance.kernels.recurrent import Columns, ScanInputs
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
        inputs = layout.in_proj(spec, hidden_size)
        gates = layout.delta_gates_proj(spec, hidden_size)
        self._gates_proj = None
        if env.model.quantization:
            self.in_proj = Linear(inputs, params, env)
            self._gates_proj = Linear(gates, params, env)
        else:
            self.in_proj = Linear(LinearSpec(inputs.modules + gates.modules), params, env)
        self.out_proj = Linear(layout.out_proj(spec, hidden_size), params, env)
        self._conv = CausalConv(spec, params.child("conv1d"), has_bias=False)
        self._scan = Scan(spec, params)
        # Unlike the model's other norms, it adds nothing to its weight.
        self._output_norm = Norm(params.add("norm.weight", spec.scan.value_dim), env.model.norm_eps)
        self._gating: Gating = "norm, then sigmoid" if spec.has_sigmoid_gate else "norm, then silu"
        self._shape = layout.local_scan(spec.scan, params.parallel)
        # Qwen3-Next's GEMMs give all that belongs to one key head, and then the next one's.
        self._num_parts = self._shape.num_key_heads if spec.has_fused_inputs else 1
        self._conv_columns = None
        if spec.has_fused_inputs:
            self._conv_columns = _conv_columns(self._shape, params.device)
        self._kernels = env.kernels

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        shape = self._shape
        by_part = (self._num_parts, -1)
        if self._gates_proj:
            head_gates = self._gates_proj.forward(normed, context)
        else:
            projected, head_gates = projected.tensor_split([-2 * shape.num_heads], dim=1)
        strengths, decays = head_gates.unflatten(1, by_part).chunk(2, dim=2)
        gate = projected.unflatten(1, by_part)[:, :, shape.input_size // self._num_parts :]
        mixed = self._conv.forward(projected, context, self._conv_columns)
        out = self._scan.forward(ScanInputs(mixed, decays, strengths), context)
        return self._kernels.gated_norm(
            out, gate, self._output_norm, shape.value_dim, gating=self._gating
        )


def _conv_columns(shape: ScanShape, device: torch.device) -> Columns:
    """Returns where the queries, keys and values lie, if each key head's are followed by a gate."""
    sizes = [shape.key_size, shape.key_size, shape.value_size, shape.value_size]
    by_head = torch.arange(sum(sizes), dtype=torch.int32).view(shape.num_key_heads, -1)
    *qkv, _ = by_head.split_with_sizes([size // shape.num_key_heads for size in sizes], dim=1)
    indices = torch.cat([part.flatten() for part in qkv])
    return Columns(indices.to(device), run=math.gcd(shape.key_dim, shape.value_dim))
