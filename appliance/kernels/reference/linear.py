"""Linear layers, with a faster form for a few rows on the CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import Norm, Projected
from appliance.kernels.reference.activation import act_and_mul
from appliance.kernels.reference.norm import add_norm

_MAX_BMM_ROWS = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or len(x) > _MAX_BMM_ROWS:
        return F.linear(x, weight, bias)
    # For few rows BLAS repacks the weights, or uses one thread. With the weights on the left, a
    # slice for each thread, it does neither, and is up to twice as fast.
    num_slices = math.gcd(len(weight), torch.get_num_threads())
    out = torch.bmm(weight.unflatten(0, (num_slices, -1)), x.T.expand(num_slices, -1, -1))
    out = out.flatten(0, 1).T.contiguous()
    return out if bias is None else out + bias


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    return linear(hidden, head, None).float()


def norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    normed = add_norm(x, residual, norm, scale)
    out = linear(normed, weight, bias)
    if activation:
        out = act_and_mul(out, activation)
    return Projected(out, normed, residual)
