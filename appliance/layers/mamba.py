"""Mamba2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config import recurrent_layout as layout
from appliance.config.recurrent import Mamba2Spec
from appliance.config.sharding import split
from appliance.kernels.interface import Norm
from appliance.kernels.recurrent import ScanInputs
from appliance.layers.causal_conv import CausalConv
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mixer import Mixer
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters
from appliance.layers.scan import Scan


class Mamba2(Mixer):
    """A selective state-space layer, whose heads are divided among the ranks."""

    def __init__(
        self, spec: Mamba2Spec, norm: InputNorm, params: Parameters, env: ModelEnv
    ) -> None:
        super().__init__(norm, params, env)
        self.in_proj = Linear(layout.in_proj(spec, env.model.hidden_size), params, env)
        self.out_proj = Linear(layout.out_proj(spec, env.model.hidden_size), params, env)
        self._conv = CausalConv(spec, params.child("conv1d"), has_bias=spec.conv_bias)
        self._scan = Scan(spec, params)
        size = spec.scan.value_size
        weight = params.add("norm.weight", size, sharding=split("attention", size))
        self._output_norm = Norm(weight, env.model.norm_eps)
        self._shape = layout.local_scan(spec.scan, params.parallel)
        self._num_groups = spec.scan.num_key_heads
        self._group_size = size // self._num_groups
        rank, num_ranks = params.parallel.attn_tp
        self._first_group = rank * self._num_groups // num_ranks
        self._kernels = env.kernels

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        shape = self._shape
        sizes = [shape.value_size, shape.input_size, shape.num_heads]
        gate, x, decays = projected.split_with_sizes(sizes, dim=1)
        out = self._scan.forward(ScanInputs(self._conv.forward(x, context), decays, None), context)
        if self._group_size > shape.value_size:
            return self._norm_across_ranks(out, gate)
        return self._kernels.gated_norm(
            out, gate, self._output_norm, self._group_size, gating="silu, then norm"
        )

    def _norm_across_ranks(self, x: Tensor, gate: Tensor) -> Tensor:
        """The gated norm, where this rank has only a part of one group."""
        gated = x.float() * F.silu(gate.float())
        sums = gated.new_zeros(len(x), self._num_groups)
        sums[:, self._first_group] = gated.square().sum(1)
        means = self._communicator.all_reduce(sums)[:, self._first_group, None] / self._group_size
        normed = gated * torch.rsqrt(means + self._output_norm.eps)
        return (normed * self._output_norm.weight).to(x.dtype)
