"""What the scan's decode and prefill kernels share: their argument, and each token's gates."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.recurrent import L2_NORM_EPS

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


class Scan(NamedTuple):
    """One layer's scan in one step, as one argument of a Triton kernel.

    The tensors are those of `ScanInputs`, `ScanWeights` and `LayerState`.
    """

    mixed: Tensor
    decays: Tensor
    strengths: Tensor  # Mamba2 does not read it.
    log_rates: Tensor
    step_bias: Tensor
    skip: Tensor | None
    matrices: Tensor
    drafts: Tensor | None
    out: Tensor  # [tokens, NUM_HEADS * VALUE_DIM]
    STRIDE_GATES: tl.constexpr  # This and the next two are of `decays` and `strengths`.
    STRIDE_PART: tl.constexpr
    HEADS_PER_PART: tl.constexpr
    STRIDE_STATE: tl.constexpr
    IS_DELTA: tl.constexpr
    NUM_HEADS: tl.constexpr
    HEADS_PER_KEY: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    INPUT_SIZE: tl.constexpr
    QUERIES: tl.constexpr  # This and the next two are `InputOffsets`.
    KEYS: tl.constexpr
    VALUES: tl.constexpr
    QUERY_SCALE: tl.constexpr
    MIN_TIME_STEP: tl.constexpr
    MAX_TIME_STEP: tl.constexpr
    BLOCK_K: tl.constexpr


@triton.jit
def gate_offsets(scan, tokens, head):
    """Returns where a head's gates lie in `decays` and in `strengths`."""
    in_token = head // scan.HEADS_PER_PART * scan.STRIDE_PART + head % scan.HEADS_PER_PART
    return tokens * scan.STRIDE_GATES + in_token


@triton.jit
def load_head_weights(scan, head):
    """Returns the bias of a head's time steps, and its rate of decay."""
    return tl.load(scan.step_bias + head), tl.exp(tl.load(scan.log_rates + head))


@triton.jit
def head_gates(scan, head_weights, decays, strengths):
    """Returns the log of each token's decay, and the strength of its update."""
    step_bias, rate = head_weights
    x = decays.to(tl.float32) + step_bias
    time_steps = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))  # The softplus.
    if scan.IS_DELTA:
        strengths = tl.sigmoid(strengths.to(tl.float32))
    else:
        time_steps = tl.clamp(time_steps, scan.MIN_TIME_STEP, scan.MAX_TIME_STEP)
        strengths = time_steps
    return -rate * time_steps, strengths


@triton.jit
def inverse_lengths(x):
    """Returns the factor that gives each vector along the last axis a length of 1."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis=-1) + _L2_NORM_EPS)
