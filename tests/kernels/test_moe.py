"""The routed experts' CUDA kernels against their reference."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from appliance.config.model import Activation
from appliance.kernels import reference
from appliance.kernels.interface import SharedOutput
from tests.kernels.states import ON_GPU, assert_near, gpu_only, randn
from tests.kernels.weights import random_experts, repacked

cuda = pytest.importorskip("appliance.kernels.cuda")

SILU = Activation()
CLAMPED = Activation("clamped", 1.702, 1.5)


def assert_like_reference(x, topk_ids, topk_weights, weights, *others):
    actual = cuda.fused_moe(x, topk_ids, topk_weights, repacked(cuda, weights), *others)
    if not getattr(weights.down, "quantizes_input", False):
        assert_near(actual, reference.fused_moe(x, topk_ids, topk_weights, weights, *others))
        return

    # Any other rounding before the second GEMM would give it other 8-bit codes, as a few still are.
    def rounded_activation(*args):
        return reference.act_and_mul(*args).to(x.dtype).float()

    with patch.object(reference.moe, "act_and_mul", rounded_activation):
        expected = reference.fused_moe(x.float(), topk_ids, topk_weights, weights, *others)
    assert_near(actual, expected, 3e-2 if ON_GPU else None)


def random_routing(num_tokens, num_experts, top_k):
    """Returns each token's expert ids and their weights."""
    weights, ids = randn(num_tokens, num_experts, dtype=torch.float32).softmax(1).topk(top_k)
    return ids, weights


@pytest.mark.parametrize(
    ("name", "num_tokens", "sizes", "has_bias"),
    [
        ("plain", 1, (5, 72, 22), False),
        ("plain", 16, (136, 32, 16), False),  # The most tokens whose pairs are not grouped.
        ("plain", 17, (136, 32, 16), False),
        ("plain", 90, (3, 72, 70), True),
        ("w8a16-fp8", 7, (4, 64, 96), False),
        ("int4", 7, (4, 64, 160), False),
        ("mxfp4", 7, (4, 64, 96), True),
        ("nvfp4", 1, (4, 64, 96), False),
        ("int8-static", 5, (4, 64, 96), False),
        ("int8-block", 3, (3, 256, 128), False),
        *gpu_only(
            *(("plain", num_tokens, (128, 2048, 768), False) for num_tokens in (1, 64, 2000)),
            *(("fp8-block", num_tokens, (32, 2048, 768), False) for num_tokens in (1, 4, 64, 2000)),
            *(("mxfp4", num_tokens, (16, 2880, 2880), True) for num_tokens in (1, 16, 100, 2000)),
            ("fp8-static", 40, (4, 256, 128), False),
        ),
    ],
)
def test_fused_moe(name, num_tokens, sizes, has_bias):
    num_experts, hidden_size, _ = sizes
    weights = random_experts(name, *sizes, has_bias=has_bias)
    x = randn(num_tokens, hidden_size)
    routing = random_routing(num_tokens, num_experts, min(num_experts - 1, 8))
    activation = CLAMPED if has_bias else SILU
    assert_like_reference(x, *routing, weights, activation, SharedOutput(x) if has_bias else None)


@pytest.mark.parametrize("hidden_size", [72, 1100])
def test_the_shared_expert_is_gated_by_the_whole_input(hidden_size):
    weights = random_experts("plain", 3, hidden_size, 16)
    shared = SharedOutput(randn(2, hidden_size), gate=randn(1, hidden_size) / hidden_size**0.5)
    assert_like_reference(randn(2, hidden_size), *random_routing(2, 3, 2), weights, SILU, shared)


def test_fused_moe_with_only_one_matrix_quantized():
    down = random_experts("plain", 4, 64, 96).down
    weights = replace(random_experts("int4", 4, 64, 96), down=down)
    assert_like_reference(randn(3, 64), *random_routing(3, num_experts=4, top_k=2), weights, SILU)


@pytest.mark.parametrize("name", ["plain", "int8-static"])
@pytest.mark.parametrize(("num_tokens", "num_local"), [(1, 3), (3, 12), (9, 3)])
def test_another_ranks_experts_add_nothing(num_tokens, num_local, name):
    weights = replace(random_experts(name, num_local, 64, 32), is_partial=True)
    x = randn(num_tokens, 64)
    topk_ids, topk_weights = random_routing(num_tokens, num_experts=2 * num_local, top_k=4)
    assert_like_reference(x, topk_ids.clamp(max=num_local), topk_weights, weights, SILU)
