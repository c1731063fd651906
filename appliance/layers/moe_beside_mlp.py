"""Gemma 4's MoE, which runs beside the layer's dense MLP."""

from torch import Tensor

from appliance.config.layout import MLP
from appliance.config.model import MoESpec
from appliance.kernels.interface import Norm
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.mlp import DenseMLP
from appliance.layers.norm import InputNorm, PlainNorm
from appliance.layers.parameters import Parameters
from appliance.layers.routed_experts import RoutedExperts


class MoEBesideMLP:
    """A dense MLP and routed experts, each with a norm before it and one after."""

    def __init__(self, spec: MoESpec, norm: InputNorm, params: Parameters, env: ModelEnv) -> None:
        """`params` are the layer's, and `norm` is the dense MLP's."""
        assert spec.shared_expert
        assert params.layer is not None
        self._mlp = DenseMLP(spec.shared_expert, norm, params.child(MLP), env)
        self.experts = RoutedExperts(spec, params.child("experts"), env)
        self._router = _ScaledRouter(spec, params.child("gate"), env)
        self._experts_norm = PlainNorm(params.child("pre_feedforward_layernorm_2"), env)
        self._post_mlp_norm = PlainNorm(params.child("post_feedforward_layernorm_1"), env)
        self._post_experts_norm = PlainNorm(params.child("post_feedforward_layernorm_2"), env)
        self._layer = params.layer
        self._communicator = env.communicator

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the MLP's output, the experts', and the residual stream."""
        dense, residual = self._mlp.forward(hidden, residual, context)
        topk_ids, topk_weights = self._router.forward(residual)
        context.buffers.save_routed_experts(self._layer, topk_ids)
        normed = self._experts_norm.forward(residual)
        routed = self.experts.forward(normed, topk_ids, topk_weights, None)
        routed = self._post_experts_norm.forward(self._communicator.all_reduce(routed))
        return self._post_mlp_norm.forward(dense), routed, residual


class _ScaledRouter:
    """A router with a norm of its own, and with a learned factor for each expert's weight."""

    def __init__(self, spec: MoESpec, params: Parameters, env: ModelEnv) -> None:
        hidden_size = env.model.hidden_size
        self._norm = Norm(params.add("scale", hidden_size), env.model.norm_eps)
        self._weight = params.add("proj.weight", spec.num_experts, hidden_size)
        self._expert_scales = params.add("per_expert_scale", spec.num_experts)
        self._spec = spec
        self._kernels = env.kernels

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kernels = self._kernels
        logits = kernels.logits(kernels.add_norm(x, None, self._norm, 1.0), self._weight)
        return kernels.select_experts(logits, None, self._spec, self._expert_scales)
