"""Each CUDA kernel against its reference: in bfloat16 on a GPU, else in Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from appliance.config.model import Activation, MLASpec, MoESpec
from appliance.kernels import reference
from appliance.kernels.interface import FP8, Norm, Rotary
from appliance.protocol.plan import NO_TOKEN, Prefix
from tests.kernels.states import ON_GPU, State, noise, random_experts, random_lora, random_quantized

cuda = pytest.importorskip("appliance.kernels.cuda")
invariant = pytest.importorskip("appliance.kernels.cuda.batch_invariant").batch_invariant_kernels()
tiled = pytest.importorskip("appliance.kernels.cuda.gemm")
attention = pytest.importorskip("appliance.kernels.cuda.attention")
prompts = pytest.importorskip("appliance.kernels.cuda.flashinfer_prefill")

SHAPES = (
    [(32, 8, 128), (16, 8, 128), (9, 3, 64), (4, 4, 256)] if ON_GPU else [(9, 3, 64), (2, 2, 16)]
)
ACTIVATIONS = [Activation(), Activation("gelu"), Activation("clamped", 1.702, 1.5)]
RANK = 512 if ON_GPU else 24
# Each is a shape, options of its spec, and a window.
ATTENTIONS = {
    "window": ((8, 2, 128 if ON_GPU else 16), {}, 37),
    "sinks": ((16, 2, 64 if ON_GPU else 16), {"has_sinks": True}, 0),
    "sinks and window": ((16, 2, 64 if ON_GPU else 16), {"has_sinks": True}, 128),
    "cap": ((4, 2, 256 if ON_GPU else 16), {"softcap": 2.0, "scale": 0.2}, 0),
    "odd heads": ((3, 3, 96 if ON_GPU else 20), {}, 0),
    "latent": (
        (20, 1, RANK + (64 if ON_GPU else 16)),
        {"mla": MLASpec(RANK, 0, 128, 128), "scale": 0.07},
        0,
    ),
}


def assert_near(actual, expected):
    error = (actual.float() - expected.float()).norm(dim=-1) / (
        expected.float().norm(dim=-1) + 1e-9
    )
    assert error.max() < (1.5e-2 if ON_GPU else 1e-5)


def twins(*args, **options):
    return State(*args, **options), State(*args, **options)


def test_prepare():
    ours, theirs = twins([(1, 1), (17, 1), (300, 1), (40, 7), (600, 600)], padding=[1, 5])
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(kernels)
    for name in "slots", "ends", "last", "ids", "positions", "locations":
        assert torch.equal(getattr(ours.batch, name), getattr(theirs.batch, name)), name
    assert torch.equal(ours.slots.computed, theirs.slots.computed)


@pytest.mark.parametrize("kind", ["rms", "rms + 1", "layer"])
@pytest.mark.parametrize("width", [64, 576, 4096])
def test_add_norm(width, kind):
    x, residual, scale = noise(5, width), noise(5, width), 0.25 if kind == "layer" else 1.0
    norm = Norm(noise(width), 1e-5, noise(width) if kind == "layer" else None, kind == "rms + 1")
    expected_residual = residual.clone()
    expected = reference.add_norm(x, expected_residual, norm, scale)
    assert_near(cuda.add_norm(x, residual, norm, scale), expected)
    assert torch.equal(residual, expected_residual)
    assert_near(cuda.add_norm(x, None, norm, 1.0), reference.add_norm(x, None, norm, 1.0))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize("width", [96, 1536, 14336])
def test_gated(width, activation):
    gate_up = noise(3, 2 * width) * 4
    assert_near(
        cuda.act_and_mul(gate_up, activation), reference.act_and_mul(gate_up.float(), activation)
    )


@pytest.mark.parametrize(
    ("tokens", "sizes", "form"),
    [(1, (5, 72, 22), "plain"), (90, (3, 72, 70), "biased")]
    + [(7, (4, 64, 96), form) for form in ("fp8", "int4", "mxfp4")]
    + [(n, (128, 2048, 768), "plain") for n in (1, 64, 2000)] * ON_GPU,
)
def test_experts(tokens, sizes, form):
    count, hidden, _ = sizes
    weights, x = random_experts(*sizes, form), noise(tokens, hidden)
    shares, chosen = noise(tokens, count, dtype=torch.float32).softmax(1).topk(min(count - 1, 8))
    activation = ACTIVATIONS[2 * (weights.up_bias is not None)]
    given = x, chosen, shares, weights, activation, x if form == "biased" else None
    assert_near(cuda.fused_moe(*given), reference.fused_moe(*given))


def test_experts_of_which_one_matrix_is_quantized():
    down = random_experts(4, 64, 96, "plain").down
    weights, x = replace(random_experts(4, 64, 96, "int4"), down=down), noise(3, 64)
    shares, chosen = noise(3, 4, dtype=torch.float32).softmax(1).topk(2)
    given = x, chosen, shares, weights, Activation()
    assert_near(cuda.fused_moe(*given), reference.fused_moe(*given))


@pytest.mark.parametrize("tokens", [1, 9])
def test_another_ranks_experts_add_nothing(tokens):
    weights, x = replace(random_experts(3, 64, 32, "plain"), is_partial=True), noise(tokens, 64)
    shares, chosen = noise(tokens, 6, dtype=torch.float32).softmax(1).topk(4)
    given = x, chosen.clamp(max=3), shares, weights, Activation()
    assert_near(cuda.fused_moe(*given), reference.fused_moe(*given))


@pytest.mark.parametrize(
    "spec",
    [
        MoESpec(128, 8, 1),
        MoESpec(60, 6, 1, renormalize=False, num_groups=5, top_k_groups=2),
        MoESpec(24, 3, 1, routed_scale=2.5, has_correction_bias=True, num_groups=4, top_k_groups=2),
    ],
    ids=["plain", "groups", "corrected"],
)
def test_route(spec):
    torch.manual_seed(0)
    logits = noise(20, spec.num_experts, dtype=torch.float32)
    correction = noise(spec.num_experts, dtype=torch.float32) if spec.has_correction_bias else None
    logits[-1] = torch.nan
    ours, theirs = (
        kernels.select_experts(logits, correction, spec) for kernels in (cuda, reference)
    )
    assert ours[0][:-1].tolist() == theirs[0][:-1].tolist()
    torch.testing.assert_close(ours[1][:-1], theirs[1][:-1])
    assert len({*ours[0][-1].tolist()} & {*range(spec.num_experts)}) == spec.top_k


@pytest.mark.parametrize("kernels", [cuda, invariant], ids=["usual", "invariant"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS[::2]], ids=["plain", "silu", "clamped"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 200, 70), (2, 1104, 36), (70, 72, 140), (5, 80, 1100)]
    + [(1, 14336, 4096), (1100, 4096, 6144), (64, 512, 28672), (100, 512, 6144)] * ON_GPU,
)
def test_norm_linear(rows, inputs, outputs, activation, kernels):
    torch.manual_seed(0)
    (x, residual), weight = noise(2, rows, inputs), noise(outputs, inputs) / inputs**0.5
    norm, bias = Norm(noise(inputs), 1e-5, offset=1.0), noise(outputs) if rows < 3 else None
    expected = reference.norm_linear(x, residual.clone(), norm, 0.5, weight, bias, activation)
    actual = kernels.norm_linear(x, residual, norm, 0.5, weight, bias, activation)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)
    assert_near(kernels.linear(x, weight, bias), reference.linear(x, weight, bias))


@pytest.mark.parametrize(
    ("rows", "width"),
    [(2200, 1208), (500, 14336), (600, 3528)] if ON_GPU else [(130, 136), (128, 328)],
)
def test_programs_that_go_through_several_tiles_and_end_with_halves(rows, width):
    torch.manual_seed(0)
    x, weight, bias = noise(rows, 72), noise(2 * width, 72) / 8, noise(2 * width)
    expected = reference.act_and_mul(reference.linear(x, weight, bias), Activation())
    assert_near(tiled.tiled_linear(x, weight, bias, tiled.WIDE, Activation()), expected)


@pytest.mark.parametrize(("kernels", "rows"), [(cuda, 1), (invariant, 3)] + [(cuda, 9)] * ON_GPU)
def test_logits(kernels, rows):
    hidden, head = noise(rows, 256), noise(1000, 256)
    logits = kernels.logits(hidden, head)
    assert logits.dtype == torch.float32
    assert_near(logits, reference.logits(hidden.float(), head.float()))


@pytest.mark.parametrize("kind", ["plain", "normed", "partial", "latent"])
@pytest.mark.parametrize("shape", [*SHAPES, (3, 1, 80)])
def test_rotate_store(shape, kind):
    heads, kv_heads, dim = shape
    latent = MLASpec(dim // 2, 0, 1, 1) if kind == "latent" else None
    ours, theirs = twins([(20, 1), (40, 19)], shape, mla=latent)
    qkv = noise(20, (heads + len(ours.kv) * kv_heads) * dim)
    norms = tuple(Norm(noise(dim), 1e-6, offset=1.0) for _ in "qk") if kind == "normed" else None
    turned = dim if kind in ("plain", "normed") else dim // 2
    rotary = Rotary(noise(64, turned).float(), norms, is_interleaved=bool(latent))
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(reference)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv)
    assert_near(ours.batch.queries, theirs.batch.queries)
    assert_near(ours.kv, theirs.kv)


@pytest.mark.parametrize(
    "lengths",
    [[1], [700], [15, 16, 17, 129], [1 + 37 * i % 90 for i in range(70)]]
    + ([[20_000, 3], [1 + 997 * i % 1500 for i in range(300)]] if ON_GPU else []),
    ids=lambda lengths: f"{len(lengths)} rows to {max(lengths)}",
)
@pytest.mark.parametrize("shape", SHAPES)
def test_short_rows_attention(shape, lengths):
    ours, theirs = twins([(length, 1) for length in lengths], shape, padding=[1])
    rows = len(lengths)
    for state in ours, theirs:
        state.prepare(reference)
        state.poison_unused_kv()
    ours.attend(cuda)
    theirs.attend(reference)
    assert_near(ours.batch.attended[:rows], theirs.batch.attended[:rows])
    assert ours.batch.attended[rows].isfinite().all()


@pytest.mark.parametrize("long", [[]] * ON_GPU + [[(80, 70)]], ids=lambda long: f"{len(long)} long")
@pytest.mark.parametrize(
    ("shape", "options"),
    [*((s, {}) for s in SHAPES[: 4 if ON_GPU else 1]), ATTENTIONS["sinks"][:2]],
)
def test_shared_prefixes(shape, options, long):
    lengths = [257 + 13 * row % 50 for row in range(150 if ON_GPU else 21)]
    prefixes = [Prefix(256, [0, 2, *range(5, len(lengths))]), Prefix(128, [1, 4])]
    ours, theirs = twins([(length, 1) for length in lengths] + long, shape, **options)
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(reference)
        state.poison_unused_kv()
        state.share(prefixes)
        if kernels is cuda:  # Of a group, only the first row's table is read for the prefix.
            state.kv[:, 0], state.slots.pages[state.batch.slots[4], :8] = torch.nan, 0
        state.attend(kernels, prefixes=prefixes)
    assert_near(ours.batch.attended, theirs.batch.attended)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("shape", "is_fp8"), [*((s, False) for s in SHAPES[:3]), (SHAPES[0], True)]
)
def test_mixed_rows_attention(shape, is_fp8):
    rows = [(33, 1), (500, 1), (2, 2), (1000, 1000), (777, 130), (64, 16)]
    ours, theirs = twins(rows, shape)
    for state in ours, theirs:
        state.prepare(reference)
        state.poison_unused_kv()
        state.kv = state.kv.to(FP8) if is_fp8 else state.kv
    assert_near(ours.attend(cuda, layers=4), theirs.attend(reference))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_attention_reads_pages_past_the_offsets_of_32_bits():
    ours, theirs = twins([(300, 1), (200, 19)], SHAPES[0])
    below = 2**31 // ours.kv[0, 0].numel()
    pool = ours.kv.new_empty(2, below + ours.kv.shape[1], *ours.kv.shape[2:])
    pool[:, below:], ours.kv = ours.kv, pool
    ours.slots.pages.add_(below)
    for state in ours, theirs:
        state.prepare(reference)
    assert_near(ours.attend(cuda), theirs.attend(reference))


def test_gathered_values_are_finite_and_others_spoil_their_keys():
    kv, order = noise(2, 3, 16, 3, 16), [40, 3, 17, 4, 47]
    expected, gathered = kv.flatten(1, 2)[:, order], noise(2, 5, 3, 16)
    kv[1, 0, 3, 2, 5], kv[1, 1, 1, 0, 0] = torch.nan, -torch.inf
    for at in (1, 2, 5), (2, 0, 0):
        expected[0][at], expected[1][at] = torch.nan, 0
    prompts.gather(kv, torch.tensor(order, dtype=torch.int32, device=kv.device), *gathered)
    torch.testing.assert_close(gathered, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_long_prompts_are_gathered_and_spoil_no_neighbour(shape, monkeypatch):
    calls, gather = [], prompts.gather
    monkeypatch.setattr(prompts, "gather", lambda *given: calls.append(gather(*given)))
    ours, theirs = twins([(33, 1), (3001, 3001), (2777, 1300), (5, 5)], shape)
    for state in ours, theirs:
        state.prepare(reference)
        state.poison_unused_kv()
        state.kv[1, state.slots.pages[state.batch.slots[3], 0]] = torch.nan
    layers = ours.attend(cuda, layers=3)
    assert bool(calls) == (torch.cuda.get_device_capability()[0] == 9)
    assert_near(layers[:, :-5], theirs.attend(reference)[:, :-5])
    assert layers[:, -5:].isnan().all()


@pytest.mark.parametrize(
    ("end", "expected"), [(600, "triton triton plan run run"), (10**6, "plan run run run run")]
)
def test_the_device_has_a_head_start_while_flashinfer_plans_unless_the_context_is_long(
    end, expected, monkeypatch
):
    calls, state = [], State([(600, 600)])
    recorder = SimpleNamespace(
        plan=lambda *_: calls.append("plan"), run=lambda *_: calls.append("run")
    )
    monkeypatch.setattr(attention, "prompt_attention", lambda *_: recorder)
    monkeypatch.setattr(attention.TritonAttention, "long", lambda *_: calls.append("triton"))
    paged = attention.PagedAttention(state.slots, state.batch, state.spec, 0, state.kv.dtype)
    for _ in range(2):
        paged.plan(0, [600], [end], [[]], [])
        for _ in range(4):
            paged.run(state.kv, None)
    assert calls == 2 * expected.split()


def test_a_plan_that_flashinfer_refuses_goes_to_triton(monkeypatch, caplog):
    class Refusing:
        def plan(self, *_, **__):
            raise RuntimeError("Buffer overflow")

    monkeypatch.setattr(attention, "prompt_attention", lambda *_: Refusing())
    monkeypatch.setattr(attention, "_HEAD_START", 0)
    ours, theirs = twins([(9, 1), (530, 520)], SHAPES[0] if ON_GPU else SHAPES[1])
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(reference)
        state.attend(kernels)
    assert_near(ours.batch.attended, theirs.batch.attended)
    assert "Buffer overflow" in caplog.text


@pytest.mark.parametrize(
    ("name", "fast"), [*((name, cuda) for name in ATTENTIONS), ("sinks and window", invariant)]
)
def test_other_kinds_of_attention(name, fast):
    shape, options, window = ATTENTIONS[name]
    rows = [(1, 1), (300, 1), (2, 2), (200, 19)] + [(3000, 700), (500, 500)] * ON_GPU
    ours, theirs = twins(rows, shape, **options)
    for state, kernels in (ours, fast), (theirs, reference):
        state.prepare(reference)
        state.poison_unused_kv()
        state.poison_behind(window or 10**6)
        state.attend(kernels, window)
    assert_near(ours.batch.attended, theirs.batch.attended)


@pytest.mark.parametrize("vocab", [360, 151_669 if ON_GPU else 9000])
def test_sample(vocab):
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
    rows = len(settings)
    ours, theirs = twins([(5 + row, 1) for row in range(rows)])
    logits = (noise(rows, vocab + 24, dtype=torch.float32) * 3)[:, :vocab]
    logits[:, 3:9], logits[:, 12] = -torch.inf, torch.nan
    logits[-1], logits[-2], logits[-3, 5] = torch.nan, -torch.inf, torch.inf
    results = []
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(reference)
        for slot, fields in zip(state.batch.slots.tolist(), settings, strict=True):
            for name, value in ({"top_p": 1.0} | fields).items():
                getattr(state.slots, name)[slot] = value
        state.slots.filled[state.batch.slots[0]] = 99  # Still in its prompt: nothing is stored.
        results.append(kernels.sample(logits, state.slots, state.batch).tolist())
    assert results[0] == results[1]
    assert results[0][-3:] == [NO_TOKEN] * 3
    assert torch.equal(ours.slots.tokens, theirs.slots.tokens)


@pytest.mark.parametrize("tokens", [1, 50, 530])
@pytest.mark.parametrize(
    ("inputs", "widths"),
    [(200, (300, 24, 40)), (72, (130, 130)), (1100, (64,))] + [(4096, (4096, 1024, 1024))] * ON_GPU,
)
def test_lora(tokens, inputs, widths):
    owners = [[1, None, 1, 0, 2, 1][token % 6] if token < 140 else None for token in range(tokens)]
    ranks = [(16, 0, 1), (37, 5, 16), (0, 0, 0)]
    lora = random_lora(owners, inputs, widths, ranks, cuda.lora_tile_size(tokens))
    ids = torch.randint(inputs, (tokens,), dtype=torch.int32, device=lora.arena.device)
    for x in noise(tokens, inputs), ids:
        before = noise(tokens, sum(widths))
        ours, theirs = before.clone(), before.clone()
        cuda.add_lora(ours, x, lora, 1, widths, inputs)
        reference.add_lora(theirs, x, lora, 1, widths, inputs)
        assert_near(ours, theirs)
        assert (ours != before).any(dim=1).tolist() == [owner in (0, 1) for owner in owners]


@pytest.mark.parametrize("tokens", [1, 50] + [530] * ON_GPU)
@pytest.mark.parametrize(("inputs", "width"), [(72, 300)] + [(4096, 14336)] * ON_GPU)
def test_gated_lora(tokens, inputs, width):
    owners = [[None, 1, 1, 0, 2, 3][token % 6] for token in range(tokens)]
    ranks = [(16, 0), (37, 5), (0, 0), (0, 17)]
    lora = random_lora(owners, inputs, (width, width), ranks, cuda.lora_tile_size(tokens))
    gate_up, given = noise(tokens, 2 * width), (noise(tokens, inputs), lora, 1, Activation())
    expected = reference.gated_lora(gate_up.clone(), *given)
    assert_near(cuda.gated_lora(gate_up, *given), expected)


@pytest.mark.parametrize("rows", [1, 17, 70])
@pytest.mark.parametrize(
    ("bits", "group", "shape"),
    [(8, 0, (40, 200)), (8, 128, (70, 320)), (4, 32, (24, 96)), (4, 0, (8, 136))]
    + [(8, 0, (6144, 4096)), (4, 128, (4096, 14336))] * ON_GPU,
)
def test_quantized_linear(rows, bits, group, shape):
    weight = random_quantized(*shape, bits, group, is_reordered=group == 32)
    x, bias = noise(rows, shape[1]), noise(shape[0]) if group else None
    expected = reference.quantized_linear(x.float(), weight, bias)
    assert_near(cuda.quantized_linear(x, weight, bias), expected)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_attention_reads_fp8(dtype):
    ours, theirs = twins([(70, 1), (3, 1)], SHAPES[0])
    for state in ours, theirs:
        state.prepare(reference)
        state.kv = state.kv.to(dtype)
    ours.attend(cuda)
    theirs.attend(reference)
    assert_near(ours.batch.attended, theirs.batch.attended)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter rounds to FP8 in a way of its own")
def test_values_are_stored_in_fp8_and_saturate():
    ours, theirs = twins([(40, 20)], (4, 4, 64))
    qkv, rotary = noise(20, 12 * 64) * 200, Rotary(noise(64, 64).float())
    for state, kernels in (ours, cuda), (theirs, reference):
        state.prepare(reference)
        state.kv = state.kv.to(FP8)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv)
    assert torch.equal(ours.kv[1].float(), theirs.kv[1].float())
    torch.testing.assert_close(ours.kv[0].float(), theirs.kv[0].float(), rtol=0.13, atol=0.01)
