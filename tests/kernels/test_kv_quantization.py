"""The Triton kernel that stores scaled keys and values, against its reference."""

import pytest
import torch

from appliance.config.model import MLASpec
from appliance.kernels import reference
from appliance.kernels.interface import FP8, KVQuantization, Rotary
from tests.kernels.states import DEVICE, DTYPE, ON_GPU, assert_near, randn, two_states

cuda = pytest.importorskip("appliance.kernels.cuda")

NUM_TOKENS = 20
NUM_PADDING_TOKENS = 4


@pytest.mark.parametrize("kind", ["by head", "mla"])
def test_kv_is_scaled_and_what_is_clipped_is_counted_but_for_padding(kind):
    num_heads, num_kv_heads, head_dim = shape = (9, 3, 80) if kind == "by head" else (4, 1, 64)
    mla = MLASpec(head_dim // 2, 0, 1, 1) if kind == "mla" else None
    rows = [(20, 1), (40, NUM_TOKENS - 1)]
    actual, expected = two_states(rows, shape, padding=[NUM_PADDING_TOKENS], mla=mla)
    width = (num_heads + len(actual.kv) * num_kv_heads) * head_dim
    qkv = (randn(NUM_TOKENS + NUM_PADDING_TOKENS, width).float() * 1000).to(DTYPE)
    rotary = Rotary(randn(64, head_dim // 2).float())
    scales = 2 + torch.rand(2, num_kv_heads, device=DEVICE)
    counts = []
    for state, kernels in (actual, cuda), (expected, reference):
        state.prepare_inputs(reference)
        if ON_GPU:  # The interpreter rounds to FP8 in a way of its own.
            state.kv = state.kv.to(FP8)
        num_clipped = torch.full([1], 7, dtype=torch.int64, device=DEVICE)
        quantization = KVQuantization(scales=scales, limit=464.0, num_clipped=num_clipped)
        kernels.rope_and_store_kv(qkv, rotary, state.batch, state.kv, quantization)
        counts.append(int(num_clipped) - 7)

    assert_near(actual.batch.queries, expected.batch.queries)
    stored, expected_stored = (state.kv[:, 1:].float() for state in (actual, expected))
    # The last bit of a quotient may tip a value to the next code, or over the limit.
    torch.testing.assert_close(stored, expected_stored, rtol=0.13, atol=0.01)
    assert ((stored - expected_stored).abs() > 0.01).float().mean() < 1e-3
    assert counts[0] == pytest.approx(counts[1], abs=2)
    assert 100 < counts[0] <= (stored.abs() >= 448).sum()
