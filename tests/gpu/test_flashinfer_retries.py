"""A failed plan, with the real FlashInfer in a real engine."""

import sys
import time

import torch

from appliance.telemetry.metrics import flashinfer_failure_counter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.models import Reference, save_model

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 128}
SHAPE |= {"max_position_embeddings": 4096, "dtype": torch.bfloat16}


def counted():
    return flashinfer_failure_counter().collect()[0].samples[0].value


def test_replies_stay_right_through_a_failed_plan_and_flashinfer_comes_back(tmp_path, monkeypatch):
    import flashinfer

    from appliance.kernels.cuda import flashinfer_prefill

    model = save_model(tmp_path, **SHAPE)
    engine = start_engine(model, device="cuda", slots=8, max_total_tokens=8192)
    exact, rounded = (Reference(model, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    layers, run = [], flashinfer_prefill.FlashInferPrefill.run
    monkeypatch.setattr(
        flashinfer_prefill.FlashInferPrefill, "run", lambda *given: layers.append(run(*given))
    )

    def uses_flashinfer(seed):
        """Checks the logprobs of a new prompt and its reply."""
        layers.clear()
        fields = ask(random_prompt(1500, seed), 8, prompt_from=0)
        (reply,) = generate(engine, [fields])
        tokens, count = fields["prompt"] + reply.tokens, len(reply.logprobs)
        truth = exact.logprobs(tokens)[-count:]
        ours = (torch.tensor(reply.logprobs) - truth).abs()
        theirs = (rounded.logprobs(tokens)[-count:] - truth).abs()
        assert ours.mean() < 1.2 * theirs.mean()
        return bool(layers)

    def lack_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    now, before = time.monotonic(), counted()
    monkeypatch.setattr(sys.modules["appliance.kernels.cuda.attention"], "monotonic", lambda: now)
    assert uses_flashinfer(seed=1)
    with monkeypatch.context() as broken:
        broken.setattr(flashinfer.BatchPrefillWithPagedKVCacheWrapper, "plan", lack_memory)
        broken.setattr(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, "plan", lack_memory)
        assert not uses_flashinfer(seed=2)
    assert not uses_flashinfer(seed=3)
    now += 11
    assert uses_flashinfer(seed=4)
    assert counted() == before + 1
