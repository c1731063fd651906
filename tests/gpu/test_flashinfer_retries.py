"""A failed plan, with the real FlashInfer in a real engine."""

import sys
import time

import torch

from appliance.telemetry.metrics import flashinfer_failure_counter
from tests.support.engine import ask, counter_value, generate, random_prompt, start_engine
from tests.support.gpu import SHAPE, load_references, logprob_errors
from tests.support.models import save_model


def test_replies_stay_right_through_a_failed_plan_and_flashinfer_comes_back(tmp_path, monkeypatch):
    import flashinfer

    from appliance.kernels.cuda import flashinfer_prefill

    attention = sys.modules["appliance.kernels.cuda.attention"]
    monkeypatch.setattr(attention, "suits_hopper_prefill", lambda *_: False)
    model = save_model(tmp_path, **SHAPE)
    engine = start_engine(model, device="cuda", slots=8, max_total_tokens=8192)
    exact, rounded = load_references(model)
    layers = []
    run = flashinfer_prefill.FlashInferPrefill.run
    monkeypatch.setattr(
        flashinfer_prefill.FlashInferPrefill, "run", lambda *given: layers.append(run(*given))
    )

    def uses_flashinfer(seed):
        """Checks the logprobs of a new prompt and its reply, and says whether FlashInfer ran."""
        layers.clear()
        fields = ask(random_prompt(1500, seed), 8, prompt_from=0)
        replies = generate(engine, [fields])
        ours, theirs = logprob_errors(exact, rounded, [fields], replies)
        assert ours.mean() < 1.2 * theirs.mean()
        return bool(layers)

    def lack_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    now = time.monotonic()
    failures_before = counter_value(flashinfer_failure_counter())
    monkeypatch.setattr(attention, "monotonic", lambda: now)
    assert uses_flashinfer(seed=1)
    with monkeypatch.context() as broken:
        broken.setattr(flashinfer.BatchPrefillWithPagedKVCacheWrapper, "plan", lack_memory)
        assert not uses_flashinfer(seed=2)
    assert not uses_flashinfer(seed=3)
    now += 11
    assert uses_flashinfer(seed=4)
    assert counter_value(flashinfer_failure_counter()) == failures_before + 1
