"""The GPU's attention against the reference: in bfloat16 on a GPU, else in Triton's interpreter."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from appliance.config.model import AttentionSpec, MLASpec
from appliance.kernels import reference
from appliance.kernels.device_profile import H100
from appliance.kernels.interface import FP8
from appliance.protocol.plan import Prefix
from tests.kernels.states import (
    HEAD_SHAPES,
    ON_GPU,
    StepState,
    assert_near,
    gpu_only,
    int32_tensor,
    randn,
    two_states,
)

cuda = pytest.importorskip("appliance.kernels.cuda")
prefill_merge = pytest.importorskip("appliance.kernels.cuda.prefill_merge")
invariant = pytest.importorskip("appliance.kernels.cuda.batch_invariant").batch_invariant_kernels()
attention = pytest.importorskip("appliance.kernels.cuda.attention")

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
KV_LORA_RANK = 512 if ON_GPU else 24
# Each is a head shape, options of its spec, and a window.
VARIANTS = {
    "window": ((8, 2, 128 if ON_GPU else 16), {}, 37),
    "sinks": ((16, 2, 64 if ON_GPU else 16), {"has_sinks": True}, 0),
    "sinks and window": ((16, 2, 64 if ON_GPU else 16), {"has_sinks": True}, 128),
    "soft cap": ((4, 2, 256 if ON_GPU else 16), {"softcap": 2.0, "scale": 0.2}, 0),
    "wide heads": ((16, 2, 512) if ON_GPU else (2, 1, 512), {"scale": 0.1}, 0),
    "odd heads": ((3, 3, 96 if ON_GPU else 20), {}, 0),
    "mla": (
        (20, 1, KV_LORA_RANK + (64 if ON_GPU else 16)),
        {"mla": MLASpec(KV_LORA_RANK, 0, 128, 128), "scale": 0.07},
        0,
    ),
}


@pytest.mark.parametrize(
    "seq_lens",
    [
        [1],
        [700],
        [15, 16, 17, 129],
        [1 + 37 * i % 90 for i in range(70)],
        *gpu_only([20_000, 3], [1 + 997 * i % 1500 for i in range(300)]),
    ],
    ids=lambda seq_lens: f"{len(seq_lens)} rows to {max(seq_lens)}",
)
@pytest.mark.parametrize("shape", HEAD_SHAPES)
def test_decode(shape, seq_lens):
    actual, expected = two_states([(seq_len, 1) for seq_len in seq_lens], shape, padding=[1])
    num_rows = len(seq_lens)
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
    actual.attend(cuda)
    expected.attend(reference)
    assert_near(actual.batch.attended[:num_rows], expected.batch.attended[:num_rows])
    assert actual.batch.attended[num_rows].isfinite().all()


@pytest.mark.parametrize(
    "prefill_rows", [*gpu_only([]), [(80, 70)]], ids=lambda rows: f"{len(rows)} prefills"
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *((shape, {}) for shape in HEAD_SHAPES[: 4 if ON_GPU else 1]),
        VARIANTS["sinks"][:2],
        *gpu_only(VARIANTS["wide heads"][:2], ((16, 2, 256), {})),
    ],
)
def test_shared_prefixes(shape, options, prefill_rows):
    decode_rows = [(257 + 13 * row % 50, 1) for row in range(150 if ON_GPU else 21)]
    prefixes = [Prefix(256, [0, 2, *range(5, len(decode_rows))]), Prefix(128, [1, 4])]
    actual, expected = two_states(decode_rows + prefill_rows, shape, **options)
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        state.poison_unused_kv()
        state.share_prefixes(prefixes)
        if kernels is cuda:  # Of a group, only the first row's table is read for the prefix.
            state.kv[:, 0] = torch.nan
            state.slots.pages[state.batch.slots[4], :8] = 0
        state.attend(kernels, prefixes=prefixes)
    assert_near(actual.batch.attended, expected.batch.attended)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "is_fp8"), [*((shape, False) for shape in HEAD_SHAPES[:3]), (HEAD_SHAPES[0], True)]
)
def test_decodes_and_prefills_in_one_step(shape, is_fp8):
    rows = [(33, 1), (500, 1), (2, 2), (1000, 1000), (777, 130), (64, 16)]
    actual, expected = two_states(rows, shape)
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
        if is_fp8:
            state.kv = state.kv.to(FP8)
    assert_near(actual.attend(cuda, num_layers=4), expected.attend(reference))


@needs_gpu
@pytest.mark.parametrize("has_decodes", [False, True])
@pytest.mark.parametrize(
    "prefill_rows",
    [[(9000, 2)], [(2049, 33)], [(4096, 128)], [(5007, 200)], [(3000, 20), (70, 9), (5, 5)]],
    ids=str,
)
@pytest.mark.parametrize("shape", [(32, 8, 128), (16, 4, 256), (16, 2, 256), (9, 3, 64)])
def test_short_prefills_after_long_contexts(shape, prefill_rows, has_decodes):
    actual, expected = two_states([(700, 1)] * 3 * has_decodes + prefill_rows, shape)
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
    assert_near(actual.attend(cuda, num_layers=2), expected.attend(reference))


def test_a_prefills_splits_are_merged_by_their_weights():
    state, _ = two_states([(9, 1), (90, 35)], (6, 2, 16))
    state.prepare_inputs(reference)
    tiles = int32_tensor([[1, 0, 32], [1, 32, 3], [0, 0, 0]])
    values = randn(3, 2, 3, 128, 16, dtype=torch.float32)
    lse = 30 * randn(3, 2, 3, 128, dtype=torch.float32)
    lse[:, :, 1] = -torch.inf
    merged = ((lse * math.log(2)).softmax(2)[..., None] * values).sum(2)
    values[:, :, 1] = torch.nan
    prefill_merge.merge_prefill_parts(prefill_merge.PrefillParts(tiles, values, lse), state.batch)
    by_token = merged.view(3, 2, 32, 4, 16)[:, :, :, :3].transpose(1, 2).flatten(2, 3)
    assert_near(state.batch.attended[1:], torch.cat([by_token[1, -3:], by_token[0]]))
    assert state.batch.attended[0].isnan().all()


@pytest.mark.parametrize(
    ("name", "fast_kernels"),
    [*((name, cuda) for name in VARIANTS), ("sinks and window", invariant)],
)
def test_variants(name, fast_kernels):
    shape, options, window = VARIANTS[name]
    rows = [(1, 1), (300, 1), (2, 2), (200, 19), *gpu_only((3000, 700), (500, 500))]
    actual, expected = two_states(rows, shape, **options)
    for state, kernels in (actual, fast_kernels), (expected, reference):
        state.prepare_inputs(reference)
        state.poison_unused_kv()
        state.poison_kv_behind(window or 10**6)
        state.attend(kernels, window)
    assert_near(actual.batch.attended, expected.batch.attended)


@pytest.mark.parametrize("window", [0, 37])
@pytest.mark.parametrize("fast_kernels", [cuda, invariant], ids=["cuda", "invariant"])
def test_an_images_tokens_see_its_later_ones(fast_kernels, window):
    rows = [(300, 1), (200, 190), (90, 20)]
    shape = (8, 2, 256) if ON_GPU else (4, 2, 16)
    actual, expected = two_states(rows, shape, max_image_tokens=140)
    lookahead = int32_tensor([0] * 211)
    for start, stop in (5, 9), (30, 170), (191, 211):
        lookahead[start:stop] = int32_tensor(range(stop - start - 1, -1, -1))
    expected.prepare_inputs(reference)
    (causal,) = expected.attend(reference, window)
    actual.prepare_inputs(reference)
    for state, kernels in (actual, fast_kernels), (expected, reference):
        state.batch = replace(state.batch, lookahead=lookahead)
        state.poison_unused_kv()
        state.attend(kernels, window)
    assert_near(actual.batch.attended, expected.batch.attended)
    has_changed = (expected.batch.attended - causal).float().norm(dim=(1, 2)) > 0.02
    assert has_changed[lookahead > 8].all()
    assert not has_changed[lookahead == 0].any()


def packed_prompts(lengths, spec):
    """Returns q, k and v as views of one GEMM's output, and each token's start and end."""
    sizes = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    heads = randn(sum(lengths), sum(sizes), spec.head_dim).split(sizes, 1)
    counts = int32_tensor(lengths)
    ends = counts.cumsum(0).int().repeat_interleave(counts)
    return *heads, ends - counts.repeat_interleave(counts), ends


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(2, 2, 64),
        AttentionSpec(2, 2, 26, window=9),
        AttentionSpec(3, 1, 256 if ON_GPU else 16, window=65, scale=0.1),
    ],
    ids=["bert", "odd heads", "gemma"],
)
def test_packed_attention(spec):
    inputs = packed_prompts([1, 7, 64, 3, 150, 1, 1, *gpu_only(2000)], spec)
    assert_near(cuda.packed_attention(*inputs, spec), reference.packed_attention(*inputs, spec))


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN):RuntimeWarning")
def test_an_overflow_stays_in_its_packed_prompt():
    spec = AttentionSpec(2, 2, 16)
    inputs = packed_prompts([5, 4, 6], spec)
    expected = reference.packed_attention(*inputs, spec)
    inputs[2][6, :, 3] = torch.inf
    actual = cuda.packed_attention(*inputs, spec)
    others = [*range(5), *range(9, 15)]
    assert_near(actual[others], expected[others])
    assert actual[5:9].isnan().all()


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_fp8_kv_cache(dtype):
    actual, expected = two_states([(70, 1), (3, 1)], HEAD_SHAPES[0])
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.kv = state.kv.to(dtype)
    actual.attend(cuda)
    expected.attend(reference)
    assert_near(actual.batch.attended, expected.batch.attended)


@needs_gpu
def test_pages_past_the_offsets_of_32_bits():
    actual, expected = two_states([(300, 1), (200, 19)], HEAD_SHAPES[0])
    first_page = 2**31 // actual.kv[0, 0].numel()
    pool = actual.kv.new_empty(2, first_page + actual.kv.shape[1], *actual.kv.shape[2:])
    pool[:, first_page:] = actual.kv
    actual.kv = pool
    actual.slots.pages.add_(first_page)
    for state in actual, expected:
        state.prepare_inputs(reference)
    assert_near(actual.attend(cuda), expected.attend(reference))


@needs_gpu
@pytest.mark.parametrize("has_decodes", [False, True])
@pytest.mark.parametrize("shape", [*HEAD_SHAPES, (28, 4, 128), (16, 1, 256), (64, 1, 64)])
def test_prefills_that_end_anywhere_in_a_page(shape, has_decodes):
    rows = [(120 + 9 * index, 2 + 7 * index) for index in range(17)]
    actual, expected = two_states([(70, 1)] * has_decodes + rows + [(1500, 400)], shape)
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
    assert_near(actual.attend(cuda, num_layers=3), expected.attend(reference))


def test_the_last_layer_of_a_large_prefill_attends_only_for_each_rows_last_tile(monkeypatch):
    monkeypatch.setattr(attention, "create_flashinfer_prefill", lambda *_: None)
    actual, expected = two_states([(9, 1), (200, 200), (450, 400)], HEAD_SHAPES[1])
    for state in actual, expected:
        state.prepare_inputs(reference)
    paged = cuda.attention(actual.slots, actual.batch, actual.spec, 0, actual.kv.dtype)
    paged.plan(1, counts=[200, 400], ends=[200, 450], pages=[[], []], prefixes=[])
    paged.run(actual.kv, None, last_tokens_only=True)
    expected.attend(reference)
    last = actual.batch.last
    assert_near(actual.batch.attended[last], expected.batch.attended[last])
    assert actual.batch.attended[[1, 201]].isnan().all()


@needs_gpu
def test_a_full_step_of_a_long_prompt():
    actual, expected = two_states([(33_000, 4300), (90, 70)], (8, 2, 128))
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
    assert_near(actual.attend(cuda), expected.attend(reference))


@needs_gpu
@pytest.mark.parametrize("shape", HEAD_SHAPES)
def test_a_nan_stays_in_its_row(shape):
    actual, expected = two_states([(33, 1), (3001, 3001), (2777, 1300), (5, 5)], shape)
    for state in actual, expected:
        state.prepare_inputs(reference)
        state.poison_unused_kv()
        state.kv[1, state.slots.pages[state.batch.slots[3], 0]] = torch.nan
    outputs = actual.attend(cuda, num_layers=3)
    assert_near(outputs[:, :-5], expected.attend(reference)[:, :-5])
    assert outputs[:, -5:].isnan().all()


@pytest.mark.parametrize(
    ("seq_len", "expected"), [(600, "triton triton plan run run"), (10**6, "plan run run run run")]
)
def test_triton_takes_the_first_layers_while_flashinfer_plans_unless_the_context_is_long(
    seq_len, expected, monkeypatch
):
    calls = []
    flashinfer = SimpleNamespace(
        plan=lambda *_: calls.append("plan"), run=lambda *_: calls.append("run")
    )
    monkeypatch.setattr(attention, "create_flashinfer_prefill", lambda *_: flashinfer)
    monkeypatch.setattr(
        attention.TritonAttention, "prefill", lambda *_, **__: calls.append("triton")
    )
    state = StepState([(600, 600)])
    paged = attention.PagedAttention(state.slots, state.batch, state.spec, 0, state.kv.dtype)
    for _ in range(2):
        paged.plan(0, counts=[600], ends=[seq_len], pages=[[]], prefixes=[])
        for _ in range(4):
            paged.run(state.kv, None)
    assert calls == 2 * expected.split()


def test_a_prefill_that_flashinfer_cannot_plan_goes_to_triton(monkeypatch, caplog):
    class FailingFlashInfer:
        def plan(self, *_, **__):
            raise RuntimeError("Buffer overflow")

    monkeypatch.setattr(attention, "suits_hopper_prefill", lambda *_: False)
    monkeypatch.setattr(attention, "create_flashinfer_prefill", lambda *_: FailingFlashInfer())
    plans_at_once = replace(H100, flashinfer_plan_overlap_layers=0)
    monkeypatch.setattr(attention, "device_profile", lambda _: plans_at_once)
    shape = HEAD_SHAPES[0] if ON_GPU else HEAD_SHAPES[1]
    actual, expected = two_states([(9, 1), (530, 520)], shape)
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        state.attend(kernels)
    assert_near(actual.batch.attended, expected.batch.attended)
    assert "Buffer overflow" in caplog.text
