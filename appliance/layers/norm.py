"""RMS norms and layer norms, alone or fused with the residual add and the GEMM around them."""

from dataclasses import replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import Norm, Projected
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.parameters import Parameters


def norm_weights(
    params: Parameters, env: ModelEnv, size: int | None = None, eps: float | None = None
) -> Norm:
    """Declares a norm of the model's kind, by default with its hidden size and its epsilon."""
    model = env.model
    size = size or model.hidden_size
    return Norm(
        weight=params.add("weight", size),
        eps=model.norm_eps if eps is None else eps,
        bias=params.add("bias", size) if model.norm == "layer" else None,
        offset=1.0 if model.norm == "rms + 1" else 0.0,
    )


def weightless_norm(params: Parameters, env: ModelEnv, size: int) -> Norm:
    """Returns an RMS norm of which the checkpoint has nothing."""
    return Norm(torch.ones(size, dtype=params.dtype, device=params.device), env.model.norm_eps)


class PlainNorm:
    """A norm that does not touch the residual stream."""

    def __init__(
        self, params: Parameters, env: ModelEnv, size: int | None = None, eps: float | None = None
    ) -> None:
        self._weights = norm_weights(params, env, size, eps)
        self._kernels = env.kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.add_norm(x, None, self._weights, 1.0)


class StreamNorm:
    """An RMS norm of each residual stream by itself, with a weight of its own, plus 1."""

    def __init__(self, params: Parameters, env: ModelEnv) -> None:
        self._weight = params.add("weight", env.model.stream_size).view(-1, env.model.hidden_size)
        self._eps = env.model.norm_eps

    def forward(self, streams: Tensor) -> Tensor:
        """`streams` is [tokens, streams, hidden]."""
        normed = F.rms_norm(streams.float(), streams.shape[2:], eps=self._eps)
        return normed.addcmul_(normed, self._weight).to(streams.dtype)


class InputNorm(Protocol):
    """The step before a sublayer: adds the previous sublayer's output to the residual stream.

    Each sublayer owns this step, so that it can be fused with the sublayer's first GEMM.
    """

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        """Adds `hidden` to `residual` in place, and returns the sublayer's input."""

    def project(
        self,
        hidden: Tensor,
        residual: Tensor,
        linear: Linear,
        context: ForwardContext,
        activation: Activation | None = None,
    ) -> Projected:
        """Runs `forward`, then `linear`, then any gated activation.

        The residual stream goes on in the result's tensor, which may not be the one given.
        """


class ResidualNorm:
    """The `InputNorm` of a pre-norm layer, whose sublayers take the norm of the residual stream."""

    def __init__(
        self, params: Parameters, env: ModelEnv, scale: float, *, may_add_one: bool = True
    ) -> None:
        """`scale` multiplies what is added to the residual stream."""
        weights = norm_weights(params, env)
        self._weights = weights if may_add_one else replace(weights, offset=0.0)
        self._scale = scale
        self._kernels = env.kernels

    def forward(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._kernels.add_norm(hidden, residual, self._weights, self._scale)

    def project(
        self,
        hidden: Tensor,
        residual: Tensor,
        linear: Linear,
        context: ForwardContext,
        activation: Activation | None = None,
    ) -> Projected:
        return linear.forward_after_norm(
            hidden, residual, self._weights, self._scale, context, activation
        )
