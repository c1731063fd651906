"""An FP8 KV cache with scales on the CUDA kernels, in graphs and in FlashInfer."""

import pytest
import torch

from appliance.engine import clip_monitor
from tests.support.engine import ask, counter_value, generate, random_prompt, start_engine
from tests.support.kv_scales import (
    RoundingCache,
    add_scales,
    enlarge_kv,
    random_scales,
    rounded_logprobs,
)
from tests.support.models import Reference, save_model
from tests.support.server import wait_for

ON_GPU = {"device": "cuda", "slots": 4, "kv_dtype": "fp8_e4m3"}
# FlashInfer takes a long prefill from the third layer on.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 128, "num_hidden_layers": 3}


# FlashInfer may take minutes to compile its kernel for FP8.
@pytest.mark.parametrize(
    "step_tokens", [256, pytest.param(1024, marks=pytest.mark.long)], ids=["triton", "flashinfer"]
)
def test_scales_are_used_and_clipping_is_counted(tmp_path, monkeypatch, step_tokens):
    monkeypatch.setattr(clip_monitor, "_POLL_SECONDS", 0)
    save_model(tmp_path, **SHAPE, max_position_embeddings=1024, dtype=torch.bfloat16)
    reference = Reference(enlarge_kv(tmp_path))
    scales = random_scales(num_layers=3, num_heads=2)
    scales[0, 0, 0] = 11  # A few of this head's keys do not fit.
    engine = start_engine(add_scales(tmp_path, scales), step_tokens=step_tokens, **ON_GPU)
    prompts = [random_prompt(600, 0), random_prompt(107, 1)]
    replies = generate(engine, [ask(prompt, 20, prompt_from=0) for prompt in prompts], 2)

    num_clipped = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.tokens
        cache = RoundingCache(scales)
        truth = reference.logprobs(tokens)
        rounding_error = (rounded_logprobs(reference, tokens, cache) - truth).abs().mean()
        assert (torch.tensor(reply.logprobs) - truth).abs().mean() < 1.5 * rounding_error
        num_clipped += cache.num_clipped
    assert num_clipped > 30

    def has_counted_them():
        engine.loop.step()
        return counter_value(engine.metrics.clipped_kv) == pytest.approx(num_clipped, rel=0.25)

    wait_for(has_counted_them)
