"""The quantized linear layers' CUDA kernels against their reference, which runs in float32."""

from dataclasses import replace

import pytest
import torch

from appliance.config.model import Activation
from appliance.kernels import reference
from appliance.kernels.interface import Norm
from tests.kernels.states import DEVICE, DTYPE, ON_GPU, assert_near, gpu_only, randn
from tests.kernels.weights import FORMATS, random_weight, repacked

cuda = pytest.importorskip("appliance.kernels.cuda")
gemm = pytest.importorskip("appliance.kernels.cuda.quantized.gemm")

SILU = Activation()
# The interpreter rounds to FP8 in a way of its own. INT8 takes the same paths.
NAMES = [name for name in FORMATS if ON_GPU or not name.startswith("fp8")]
W8A8_NAMES = [name for name in NAMES if FORMATS[name].get("quantizes_input")]
WEIGHT_ONLY_NAMES = [name for name in NAMES if name not in W8A8_NAMES]


@pytest.mark.parametrize("num_rows", [1, 5, *gpu_only(300)])
@pytest.mark.parametrize("name", NAMES)
def test_each_format_after_a_norm(name, num_rows):
    weight = random_weight(name, 256, 288)
    x, residual = randn(2, num_rows, 288)
    norm = Norm(randn(288), eps=1e-5)
    bias = randn(256)
    args = x, residual.clone(), norm, 0.5, repacked(cuda, weight), bias, SILU
    actual = cuda.quantized_norm_linear(*args)
    new_residual = (x.float() * 0.5 + residual).to(DTYPE)
    normed = reference.add_norm(new_residual.float(), None, norm, 1.0)
    expected = reference.act_and_mul(reference.quantized_linear(normed, weight, bias), SILU)
    assert_near(actual.out, expected)
    assert_near(actual.normed, normed)
    assert_near(actual.residual, new_residual)


@pytest.mark.parametrize(
    ("name", "shape", "num_rows"),
    [
        ("w8a16-fp8", (41, 200), 17),
        ("int4-row", (9, 136), 3),  # Its rows are not shuffled.
        ("int4", (70, 1184), 2),
        ("nvfp4", (24, 48), 70),
        ("int8", (41, 208), 1),
        ("int8", (41, 200), 1),
        ("int8", (41, 1200), 17),
        ("int8-block", (256, 1184), 3),
        ("int8-block", (128, 64), 1),
        *gpu_only(
            *(("int4", (4096, 14336), num_rows) for num_rows in (1, 12, 30, 64, 100, 500, 3000)),
            *(("fp8", (6144, 4096), num_rows) for num_rows in (1, 2, 12, 64, 100, 501, 3000)),
            *(("fp8-block", (2048, 4096), num_rows) for num_rows in (1, 12, 100, 3001)),
        ),
    ],
)
def test_odd_and_real_sizes(name, shape, num_rows):
    weight = random_weight(name, *shape)
    packed = repacked(cuda, weight)
    for _ in range(2):  # Split-K must leave its counters ready for another launch.
        x = randn(num_rows, weight.inputs)
        expected = reference.quantized_linear(x.float(), weight, None)
        assert_near(cuda.quantized_linear(x, packed, None), expected)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has no races")
@pytest.mark.parametrize("num_rows", [8, 16, 32, 64, 256])
def test_a_gemm_that_fills_the_gpu_repeats_its_bits(num_rows):
    """Tensor cores once read registers that the loop's next turn had already overwritten."""
    packed = repacked(cuda, random_weight("int4", 28672, 4096))
    x = randn(num_rows, 4096)
    first = cuda.quantized_linear(x, packed, None)
    assert all(torch.equal(cuda.quantized_linear(x, packed, None), first) for _ in range(50))


def test_act_order():
    order = torch.randperm(256, dtype=torch.int32, device=DEVICE)
    weight = replace(random_weight("int4", 32, 256), order=order)
    x = randn(3, 256)
    expected = reference.quantized_linear(x.float(), weight, None)
    assert_near(cuda.quantized_linear(x, repacked(cuda, weight), None), expected)


@pytest.mark.parametrize("name", [*W8A8_NAMES, "int4"])
def test_the_activation_before_a_gemm(name):
    weight = random_weight(name, 128, 288)
    gate_up = randn(5, 2 * 288)
    expected = reference.quantized_linear(gate_up.float(), weight, None, SILU)
    assert_near(cuda.quantized_linear(gate_up, repacked(cuda, weight), None, SILU), expected)


@pytest.mark.parametrize("dtype", [DTYPE, *gpu_only(torch.float16)])
@pytest.mark.parametrize("name", WEIGHT_ONLY_NAMES)
def test_dequantize(name, dtype):
    weight = random_weight(name, 40, 288)
    expected = reference.quantized.dequantize(weight, slice(None))
    assert_near(gemm.dequantize(repacked(cuda, weight), dtype), expected)


@pytest.mark.parametrize("name", W8A8_NAMES)
def test_other_tokens_do_not_change_a_tokens_rounding(name):
    packed = repacked(cuda, random_weight(name, 128, 288))
    x = randn(5, 288)
    beside_outliers = torch.cat([x[:1], x[1:] * 1000])
    first = cuda.quantized_linear(x, packed, None)[0]
    assert torch.equal(cuda.quantized_linear(beside_outliers, packed, None)[0], first)
    # Alone it takes the GEMV, whose sums go in another order.
    assert_near(cuda.quantized_linear(x[:1], packed, None)[0], first, 4e-3 if ON_GPU else None)
