"""The mixture of experts (MoE): a router, routed experts and any shared expert."""

import torch
from torch import Tensor

from appliance.config import layout
from appliance.config.model import MoESpec
from appliance.kernels.interface import SharedOutput
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mlp import DenseMLP
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters
from appliance.layers.routed_experts import RoutedExperts


class Router:
    """Selects each token's experts. Every rank has all of it."""

    def __init__(self, spec: MoESpec, params: Parameters, env: ModelEnv) -> None:
        self._weight = params.add("weight", spec.num_experts, env.model.hidden_size)
        self._bias = params.add("bias", spec.num_experts) if spec.bias else None
        self._correction_bias = None
        if spec.has_correction_bias:
            self._correction_bias = params.add(
                "e_score_correction_bias", spec.num_experts, dtype=torch.float32
            )
        self._spec = spec
        self._kernels = env.kernels

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, both [tokens, top_k]."""
        logits = self._kernels.logits(x, self._weight)
        if self._bias is not None:
            logits = logits + self._bias
        return self._kernels.select_experts(logits, self._correction_bias, self._spec)


class MoE:
    """The sublayer that takes the place of an MLP."""

    def __init__(self, spec: MoESpec, norm: InputNorm, params: Parameters, env: ModelEnv) -> None:
        assert params.layer is not None
        self.experts = RoutedExperts(spec, params.child("experts"), env)
        self._router = Router(spec, params.child("gate"), env)
        self._shared_expert = self._shared_gate = None
        if spec.shared_expert:
            shared_params = params.child(spec.shared_expert_name)
            self._shared_expert = DenseMLP(spec.shared_expert, norm, shared_params, env)
        if spec.has_shared_gate:
            self._shared_gate = params.add("shared_expert_gate.weight", 1, env.model.hidden_size)
        self._latent_projs = None
        if spec.latent_size:
            assert not spec.has_shared_gate, "the kernel that applies it sees only the latent"
            linears = layout.latent_linears(spec, env.model.hidden_size)
            self._latent_projs = [Linear(linear, params, env) for linear in linears]
        self._norm = norm
        self._layer = params.layer
        self._communicator = env.communicator

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the residual stream, to which it is not yet added."""
        shared = self._shared_expert
        if shared:  # The norm is fused with the shared expert's first GEMM.
            intermediate, normed, residual = shared.gate_up(hidden, residual, context)
        else:
            normed = self._norm.forward(hidden, residual)
        topk_ids, topk_weights = self._router.forward(normed)
        shared_output = None
        if shared:
            output = shared.down_proj.forward(intermediate, context)
            shared_output = SharedOutput(output, self._shared_gate)
        context.buffers.save_routed_experts(self._layer, topk_ids)
        if self._latent_projs:
            to_latent, from_latent = self._latent_projs
            latent = to_latent.forward(normed, context)
            routed = self.experts.forward(latent, topk_ids, topk_weights, None)
            hidden = from_latent.forward(routed, context)
            hidden = hidden.add_(shared_output.hidden) if shared_output else hidden
        else:
            hidden = self.experts.forward(normed, topk_ids, topk_weights, shared_output)
        return self._communicator.all_reduce(hidden), residual
