"""Each CUDA kernel against its reference: in bfloat16 on a GPU, else in Triton's interpreter.

Attention, the routed experts and quantized weights have files of their own.
"""

import pytest
import torch
from msgspec.structs import astuple

from appliance.config.model import Activation, MLASpec, MoESpec
from appliance.kernels import reference
from appliance.kernels.download import Fence
from appliance.kernels.interface import FP8, Norm, Rotary
from appliance.protocol.plan import NO_TOKEN, REJECTED
from appliance.protocol.request import LogprobOptions
from appliance.runner.logprobs import PendingLogprobs, Positions
from tests.kernels.states import (
    HEAD_SHAPES,
    ON_GPU,
    assert_near,
    gpu_only,
    int32_tensor,
    randn,
    random_lora,
    two_states,
)

cuda = pytest.importorskip("appliance.kernels.cuda")
invariant = pytest.importorskip("appliance.kernels.cuda.batch_invariant").batch_invariant_kernels()
gemm = pytest.importorskip("appliance.kernels.cuda.gemm")

SILU = Activation()
GELU = Activation("gelu")
CLAMPED = Activation("clamped", 1.702, 1.5)


def test_prepare_inputs():
    actual, expected = two_states([(1, 1), (17, 1), (300, 1), (40, 7), (600, 600)], padding=[1, 5])
    actual.prepare_inputs(cuda)
    expected.prepare_inputs(reference)
    for name in "slots", "ends", "last", "ids", "positions", "locations":
        assert torch.equal(getattr(actual.batch, name), getattr(expected.batch, name)), name
    assert torch.equal(actual.slots.computed, expected.slots.computed)


def test_drafts_are_placed_in_the_rows_after_their_sequences():
    actual, expected = two_states([(15, 1), *[(40, 1)] * 7])
    drafts = int32_tensor([[0, 3, 5, 6, 7], [4, 0, 0, 0, 0], [5, 2, NO_TOKEN, NO_TOKEN, 0]])
    for state, kernels in (actual, cuda), (expected, reference):
        state.slots.pages[:, 1] = 9
        state.prepare_inputs(reference)
        state.batch.positions[5] = 30
        proposed = state.slots.tokens[state.batch.slots[5], 31:33].tolist()
        kernels.place_drafts(drafts, state.slots, state.batch)
    for name in "slots", "ends", "ids", "positions", "locations":
        assert torch.equal(getattr(actual.batch, name), getattr(expected.batch, name)), name
    assert torch.equal(actual.slots.tokens, expected.slots.tokens)
    assert actual.batch.ids[[1, 2, 3, 6, 7]].tolist() == [5, 6, 7, *proposed]
    assert actual.batch.ends[1:5].tolist() == [16, 17, 18, 40]
    assert actual.batch.locations[2:4].tolist() == [9 * 16, 9 * 16 + 1]


@pytest.mark.parametrize("kernels", [cuda, reference], ids=["cuda", "reference"])
@pytest.mark.parametrize(
    ("sampled", "num_accepted"),
    [
        ([5, 6, 7, 8], 3),
        ([5, 9, 7, 8], 1),
        ([9, 6, 7, 8], 0),
        ([5, 6, NO_TOKEN, 8], 1),
        ([NO_TOKEN, 6, 7, 8], 0),
    ],
)
def test_drafts_are_accepted_up_to_the_first_that_is_wrong(kernels, sampled, num_accepted):
    state, _ = two_states([(40, 1)] * 6)
    state.prepare_inputs(reference)
    state.batch.ids[:] = int32_tensor([0, 4, 0, 5, 6, 7])
    tokens = int32_tensor([3, 2, *sampled])
    drafts = int32_tensor([[0, 1, 4, 0, 0], [2, 3, 5, 6, 7]])
    kernels.accept_drafts(drafts, tokens, state.slots, state.batch)
    kept = sampled[: 1 + num_accepted]
    assert tokens.tolist() == [3, REJECTED, *kept, *[REJECTED] * (3 - num_accepted)]
    lengths = state.slots.computed[state.batch.slots]
    assert lengths.tolist() == [40, 40, 40 + num_accepted, 40, 40, 40]


@pytest.mark.parametrize("kind", ["rms", "rms + 1", "layer"])
@pytest.mark.parametrize("width", [64, 576, 4096])
def test_add_norm(width, kind):
    x = randn(5, width)
    residual = randn(5, width)
    scale = 0.25 if kind == "layer" else 1.0
    norm = Norm(
        randn(width),
        eps=1e-5,
        bias=randn(width) if kind == "layer" else None,
        offset=1.0 if kind == "rms + 1" else 0.0,
    )
    expected_residual = residual.clone()
    expected = reference.add_norm(x, expected_residual, norm, scale)
    assert_near(cuda.add_norm(x, residual, norm, scale), expected)
    assert torch.equal(residual, expected_residual)
    assert_near(cuda.add_norm(x, None, norm, 1.0), reference.add_norm(x, None, norm, 1.0))


@pytest.mark.parametrize(
    "activation", [SILU, GELU, CLAMPED], ids=lambda activation: activation.kind
)
@pytest.mark.parametrize("width", [96, 1536, 14336])
def test_act_and_mul(width, activation):
    gate_up = randn(3, 2 * width) * 4
    expected = reference.act_and_mul(gate_up.float(), activation)
    assert_near(cuda.act_and_mul(gate_up, activation), expected)


@pytest.mark.parametrize(
    "spec",
    [
        MoESpec(128, 8, 1),
        MoESpec(100, 6, 1, logit_scale=0.3),
        MoESpec(60, 6, 1, renormalize=False, num_groups=5, top_k_groups=2),
        MoESpec(24, 3, 1, routed_scale=2.5, has_correction_bias=True, num_groups=4, top_k_groups=2),
    ],
    ids=["plain", "scaled", "groups", "sigmoid with bias"],
)
def test_select_experts(spec):
    torch.manual_seed(0)
    logits = randn(20, spec.num_experts, dtype=torch.float32)
    correction = randn(spec.num_experts, dtype=torch.float32) if spec.has_correction_bias else None
    scales = randn(spec.num_experts) if spec.logit_scale != 1 else None
    logits[-1] = torch.nan
    ids, weights = cuda.select_experts(logits, correction, spec, scales)
    expected_ids, expected_weights = reference.select_experts(logits, correction, spec, scales)
    assert ids[:-1].tolist() == expected_ids[:-1].tolist()
    torch.testing.assert_close(weights[:-1], expected_weights[:-1])
    valid_ids_of_nan_token = set(ids[-1].tolist()) & set(range(spec.num_experts))
    assert len(valid_ids_of_nan_token) == spec.top_k


def test_scale_both():
    both, scale = randn(2, 3, 1100), randn(1)
    expected = both.float() * scale
    cuda.scale_both(*both, scale)
    assert_near(both, expected)


@pytest.mark.parametrize("kernels", [cuda, invariant], ids=["default", "invariant"])
@pytest.mark.parametrize("activation", [None, SILU, CLAMPED], ids=["plain", "silu", "clamped"])
@pytest.mark.parametrize(
    ("num_rows", "in_features", "out_features"),
    [
        (1, 200, 70),
        (2, 1104, 36),
        (70, 72, 140),
        (5, 80, 1100),
        *gpu_only((1, 14336, 4096), (1100, 4096, 6144), (64, 512, 28672), (100, 512, 6144)),
        *gpu_only((64, 512, 24576), (9, 4096, 12352), (64, 2048, 64), (128, 2048, 72)),
        *gpu_only((2, 4104, 3100), (17, 14336, 4096), (32, 2048, 57344), (8, 136, 100_000)),
    ],
)
def test_norm_linear(num_rows, in_features, out_features, activation, kernels):
    torch.manual_seed(0)
    x, residual = randn(2, num_rows, in_features)
    weight = randn(out_features, in_features) / in_features**0.5
    norm = Norm(randn(in_features), eps=1e-5, offset=1.0)
    bias = randn(out_features) if num_rows < 3 else None
    expected = reference.norm_linear(x, residual.clone(), norm, 0.5, weight, bias, activation)
    actual = kernels.norm_linear(x, residual, norm, 0.5, weight, bias, activation)
    assert_near(actual.out, expected.out)
    assert_near(actual.normed, expected.normed)
    assert_near(actual.residual, expected.residual)
    assert_near(kernels.linear(x, weight, bias), reference.linear(x, weight, bias))


@pytest.mark.parametrize(
    ("num_rows", "width"),
    [(2200, 1208), (500, 14336), (600, 3528)] if ON_GPU else [(130, 136), (128, 328)],
)
def test_persistent_gemm_with_several_waves_and_half_tiles(num_rows, width):
    torch.manual_seed(0)
    x = randn(num_rows, 72)
    weight = randn(2 * width, 72) / 8
    bias = randn(2 * width)
    expected = reference.act_and_mul(reference.linear(x, weight, bias), SILU)
    assert_near(gemm.gemm(x, weight, bias, gemm.LARGE_TILES, SILU), expected)


@pytest.mark.parametrize(("kernels", "num_rows"), [(cuda, 1), (invariant, 3), *gpu_only((cuda, 9))])
@pytest.mark.parametrize("num_outputs", [100, *gpu_only(8, 1000, 2000, 151_669)])
def test_logits(kernels, num_rows, num_outputs):
    hidden = randn(num_rows, 256)
    head = randn(num_outputs, 256)
    logits = kernels.logits(hidden, head)
    assert logits.dtype == torch.float32
    assert_near(logits, reference.logits(hidden.float(), head.float()))


@pytest.mark.parametrize("num_rows", [3, 6, *gpu_only(32, 33)])
def test_a_narrow_weight_with_more_rows_than_two(num_rows):
    x = randn(num_rows, 2048 if ON_GPU else 72)
    weight = randn(256 if ON_GPU else 10, x.shape[1]) / 8
    bias = randn(len(weight))
    assert_near(cuda.linear(x, weight, bias), reference.linear(x, weight, bias))
    assert_near(cuda.logits(x, weight), reference.logits(x.float(), weight.float()))


@pytest.mark.parametrize("kind", ["plain", "qk norm", "partial", "gated", "mla"])
@pytest.mark.parametrize("shape", [*HEAD_SHAPES, (3, 1, 80)])
def test_rope_and_store_kv(shape, kind):
    num_heads, num_kv_heads, head_dim = shape
    mla = MLASpec(head_dim // 2, 0, 1, 1) if kind == "mla" else None
    actual, expected = two_states([(20, 1), (40, 19)], shape, mla=mla)
    num_gates = num_heads if kind == "gated" else 0
    qkv = randn(20, (num_heads + num_gates + len(actual.kv) * num_kv_heads) * head_dim)
    qk_norms = None
    if kind == "qk norm":
        qk_norms = tuple(Norm(randn(head_dim), eps=1e-6, offset=1.0) for _ in range(2))
    rotary_dim = head_dim if kind in ("plain", "qk norm") else head_dim // 2
    angles = randn(64, rotary_dim).float()
    rotary = Rotary(angles, qk_norms, is_interleaved=kind == "mla", skips_gates=kind == "gated")
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv)
    assert_near(actual.batch.queries, expected.batch.queries)
    assert_near(actual.kv, expected.kv)


@pytest.mark.parametrize(
    ("num_kv_parts", "options"),
    [
        (2, {"norms_values": True}),
        (1, {"norms_values": True, "keys_are_values": True}),
        (0, {}),  # The layer reads another's KV.
        (2, {"query_scales": 1 + randn(64).float().abs()}),
    ],
    ids=["norms values", "keys are values", "queries alone", "query scales"],
)
@pytest.mark.parametrize("shape", [(4, 2, 512), (3, 1, 80)])
def test_ropes_further_modes(shape, num_kv_parts, options):
    num_heads, num_kv_heads, head_dim = shape
    actual, expected = two_states([(20, 1), (40, 19)], shape)
    qkv = randn(20, (num_heads + num_kv_parts * num_kv_heads) * head_dim)
    qk_norms = tuple(Norm(randn(head_dim), eps=1e-6) for _ in range(2))
    rotary = Rotary(randn(64, head_dim).float(), qk_norms, **options)
    before = actual.kv.clone()
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv)
    assert_near(actual.batch.queries, expected.batch.queries)
    assert_near(actual.kv, expected.kv)
    assert torch.equal(actual.kv, before) == (num_kv_parts == 0)


@pytest.mark.parametrize("gate_size", [1, 200])
def test_sigmoid_gate(gate_size):
    x, gate = randn(3, 6, 200), randn(3, 14, gate_size)[:, 1:12:2]
    assert_near(cuda.sigmoid_gate(x, gate), reference.sigmoid_gate(x, gate))


@pytest.mark.skipif(not ON_GPU, reason="the interpreter rounds to FP8 in a way of its own")
def test_kv_is_stored_in_fp8_and_saturates():
    actual, expected = two_states([(40, 20)], (4, 4, 64))
    qkv = randn(20, 12 * 64) * 200
    rotary = Rotary(randn(64, 64).float())
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        state.kv = state.kv.to(FP8)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv)
    assert torch.equal(actual.kv[1].float(), expected.kv[1].float())
    torch.testing.assert_close(actual.kv[0].float(), expected.kv[0].float(), rtol=0.13, atol=0.01)


def test_penalize():
    settings = [
        {},
        {"repetition_penalty": 1.3, "output_start": 30},
        {"frequency_penalty": 0.7, "output_start": 30},
        {"presence_penalty": -1.5, "output_start": 2500},
        {"repetition_penalty": 0.8, "frequency_penalty": -0.2, "presence_penalty": 2.0},
        {"repetition_penalty": 2.0, "repetition_start": 40, "output_start": 40},
        {"repetition_penalty": 2.0, "presence_penalty": 1.0, "output_start": 90},  # In its prompt.
    ]
    lengths = [50, 50, 50, 5000, 2049, 50, 50]
    state, _ = two_states([(length, 1) for length in lengths])
    state.prepare_inputs(reference)
    for slot, fields in zip(state.batch.slots.tolist(), settings, strict=True):
        for name, value in fields.items():
            getattr(state.slots, name)[slot] = value
    before = randn(len(settings), 400, dtype=torch.float32)
    actual, expected = before.clone(), before.clone()
    cuda.penalize(actual[:, :360], state.slots, state.batch)
    reference.penalize(expected[:, :360], state.slots, state.batch)
    torch.testing.assert_close(actual, expected)
    assert (actual != before).any(dim=1).tolist() == [False] + [True] * 6


@pytest.mark.parametrize("vocab_size", [360, 151_669 if ON_GPU else 9000])
@pytest.mark.parametrize("kernels", [cuda, reference], ids=["cuda", "reference"])
def test_logprobs_are_those_of_a_log_softmax(kernels, vocab_size):
    logits = randn(5, vocab_size, dtype=torch.float32) * 3
    sampled_ids = vocab_size - 50
    logits[0, -20] = 30  # It has mass, but is never among the top.
    logits[2, 100:140] += 20  # The top share their groups.
    logits[4, : sampled_ids - 2] = -torch.inf  # Fewer are allowed than are asked for.
    rows, temperatures = [0, 2, 3, 4], [1.0, 0.5, 2.0, 1.0]
    chosen = int32_tensor([5, 6, 120, 8, sampled_ids - 1])
    options = [LogprobOptions(top, ids=(9, 3)[:top], with_ranks=True) for top in (20, 7, 0, 5)]
    positions = Positions(rows, temperatures, options)
    pending = PendingLogprobs(kernels, logits, chosen, positions, sampled_ids)
    Fence(logits.device).wait()
    for actual, row, temperature, option in zip(
        pending.read(), rows, temperatures, options, strict=True
    ):
        expected = (logits[row] / temperature).log_softmax(0).nan_to_num().cpu()
        logprob, top_ids, top_logprobs, named, rank = astuple(actual)
        assert logprob == pytest.approx(float(expected[chosen[row]]), abs=1e-4)
        best = expected[:sampled_ids].topk(option.top).values.tolist()
        assert top_logprobs == pytest.approx(best, abs=1e-4)
        assert expected[top_ids].tolist() == best
        assert len({*top_ids} & {*range(sampled_ids)}) == option.top
        assert named == pytest.approx(expected[list(option.ids)].tolist(), abs=1e-4)
        assert rank == 1 + (expected[:sampled_ids] > expected[chosen[row]]).sum()


@pytest.mark.parametrize(
    ("vocab_size", "spread"),
    [(360, 3), (151_669 if ON_GPU else 9000, 3), (128_256 if ON_GPU else 5000, 0.1)],
)
def test_sample(vocab_size, spread):
    settings = [
        {"temperature": 0.0},
        {"temperature": 1.0},
        {"temperature": 1e-6, "top_p": 0.9},
        {"temperature": 3.0, "top_k": 1},
        {"temperature": 1.5, "top_k": 20},
        {"temperature": 0.8, "top_p": 0.3},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 1.2, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
    ] * (16 if ON_GPU else 2)
    num_rows = len(settings)
    actual, expected = two_states([(5 + row, 1) for row in range(num_rows)])
    logits = (randn(num_rows, vocab_size + 24, dtype=torch.float32) * spread)[:, :vocab_size]
    logits[:, 3:9] = -torch.inf
    logits[:, 12] = torch.nan
    # In the last three rows, the best logit is not finite.
    logits[-1] = torch.nan
    logits[-2] = -torch.inf
    logits[-3, 5] = torch.inf
    for state in actual, expected:
        state.prepare_inputs(reference)
        for slot, fields in zip(state.batch.slots.tolist(), settings, strict=True):
            for name, value in ({"top_p": 1.0} | fields).items():
                getattr(state.slots, name)[slot] = value
        state.slots.filled[state.batch.slots[0]] = 99  # Still in its prefill: nothing is stored.
    tokens = cuda.sample(logits, actual.slots, actual.batch).tolist()
    assert tokens == reference.sample(logits, expected.slots, expected.batch).tolist()
    assert tokens[-3:] == [NO_TOKEN] * 3
    assert torch.equal(actual.slots.tokens, expected.slots.tokens)


@pytest.mark.parametrize("num_tokens", [1, 50, 530])
@pytest.mark.parametrize(
    ("in_features", "widths"),
    [
        (200, (300, 24, 140, 6)),
        (72, (130, 130)),
        (1100, (64,)),
        *gpu_only((4096, (4096, 1024, 1024))),
    ],
)
def test_add_lora(num_tokens, in_features, widths):
    pattern = [1, None, 1, 0, 2, 1]
    adapters = [pattern[token % 6] if token < 140 else None for token in range(num_tokens)]
    ranks = [(16, 0, 1, 3), (37, 5, 16, 8), (0, 0, 0, 0)]
    lora = random_lora(adapters, in_features, widths, ranks, cuda.lora_tile_size(num_tokens))
    ids = torch.randint(in_features, (num_tokens,), dtype=torch.int32, device=lora.arena.device)
    for x in randn(num_tokens, in_features), ids:
        before = randn(num_tokens, sum(widths))
        actual = before.clone()
        expected = before.clone()
        cuda.add_lora(actual, x, lora, 1, widths, in_features)
        reference.add_lora(expected, x, lora, 1, widths, in_features)
        assert_near(actual, expected)
        is_changed = (actual != before).any(dim=1).tolist()
        assert is_changed == [adapter in (0, 1) for adapter in adapters]


@pytest.mark.parametrize("num_tokens", [1, 50, *gpu_only(530)])
@pytest.mark.parametrize(("in_features", "width"), [(72, 300), *gpu_only((4096, 14336))])
def test_gated_lora(num_tokens, in_features, width):
    pattern = [None, 1, 1, 0, 2, 3]
    adapters = [pattern[token % 6] for token in range(num_tokens)]
    ranks = [(16, 0), (37, 5), (0, 0), (0, 17)]
    tile_size = cuda.lora_tile_size(num_tokens)
    lora = random_lora(adapters, in_features, (width, width), ranks, tile_size)
    gate_up = randn(num_tokens, 2 * width)
    x = randn(num_tokens, in_features)
    expected = reference.gated_lora(gate_up.clone(), x, lora, 1, SILU)
    assert_near(cuda.gated_lora(gate_up, x, lora, 1, SILU), expected)
