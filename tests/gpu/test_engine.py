"""The tuned path against `transformers`, and against itself without graphs."""

import os

import numpy as np
import pytest
import torch
import triton

from appliance.config.engine import AdapterConfig
from appliance.kernels.download import Fence
from appliance.kernels.upload import upload
from appliance.protocol.request import Identity
from tests.support.adapters import OPTIONS, adapted, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.models import Reference, save_model

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 128}
SHAPE |= {"max_position_embeddings": 4096, "dtype": torch.bfloat16}
FAST = {"device": "cuda", "slots": 48, "max_total_tokens": 65536}


@pytest.fixture(scope="module", params=["llama", "qwen2", "qwen3", "real"])
def model(request, tmp_path_factory):
    if request.param != "real":
        return save_model(tmp_path_factory.mktemp("model"), request.param, **SHAPE)
    return os.environ.get("TEST_MODEL_FOLDER") or pytest.skip("TEST_MODEL_FOLDER is not set")


def crowd():
    stem = random_prompt(2500, 99)
    asks = [
        ask(stem[: 23 * i] + random_prompt(1 + 31 * i % 70, i), 40, prompt_from=[None, 0][i % 2])
        for i in range(21)
    ]
    return [*asks, ask(stem, 30, prompt_from=0)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step_tokens": 100, "max_total_tokens": 2560},
        {"decode_graphs": False, "prompt_graphs": False, "depth": 1},
        {"dtype": "float16"},
        {"is_deterministic": True},
    ],
    ids=["graphs", "chunks and preemption", "eager", "float16", "deterministic"],
)
def test_logprobs_are_as_near_float32_as_transformers_bfloat16_is(model, options):
    engine, asks = start_engine(model, **FAST | options), crowd()
    exact, rounded = (Reference(model, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    replies = generate(engine, asks, steps_between=2) + generate(engine, asks)
    assert any(reply.last.preemptions for reply in replies) == ("step_tokens" in options)
    replies += generate(engine, asks[1:2])  # One row has kernels of its own.
    ours, theirs = [], []
    for fields, reply in zip([*asks, *asks, asks[1]], replies, strict=True):
        tokens, count = fields["prompt"] + reply.tokens, len(reply.logprobs)
        truth = exact.logprobs(tokens)[-count:]
        ours.append((torch.tensor(reply.logprobs) - truth).abs())
        theirs.append((rounded.logprobs(tokens)[-count:] - truth).abs())
        assert [score.logprob for score in reply.output_logprobs] == [
            s.top_logprobs[0] for s in reply.output_logprobs
        ]
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"error: ours {ours.mean():.4f} (worst {ours.max():.3f}), ", end="")
    print(f"transformers {theirs.mean():.4f} (worst {theirs.max():.3f})")
    assert ours.mean() < 1.2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


def test_rows_that_share_prefixes_err_no_more_than_those_that_do_not(tmp_path, monkeypatch):
    model, stems = save_model(tmp_path, **SHAPE), [random_prompt(1100, seed) for seed in range(2)]
    engine, exact = start_engine(model, **FAST), Reference(model, torch.float32, "cuda")
    generate(engine, [ask(stem, 1) for stem in stems])
    asks = [
        ask(stems[i % 2][: 1100 * bool(i % 7)] + random_prompt(9, i), 20 + i) for i in range(40)
    ]
    plans, forward = [], engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda p, f: plans.append(p) or forward(p, f))
    errors = []
    for is_shared in True, False:
        plans.clear()
        replies = generate(engine, asks, steps_between=1)
        kinds = {plan.kind for plan in plans if len(plan.prefixes) == 2}
        assert kinds == ({"decode", "prompt"} if is_shared else set())
        truths = [
            exact.logprobs(fields["prompt"] + reply.tokens)[-len(reply.tokens) :]
            for fields, reply in zip(asks, replies, strict=True)
        ]
        found = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
        errors.append((found - torch.cat(truths)).abs().mean())
        monkeypatch.setattr(engine.scheduler, "_shared_prefixes", None)
    assert errors[0] < 1.2 * errors[1]


def test_the_host_waits_for_the_device_only_to_retire_a_step(tmp_path, monkeypatch):
    engine = start_engine(save_model(tmp_path, **SHAPE), **FAST, warm_up=True)
    wait = Fence.wait

    def allowed(fence):
        torch.cuda.set_sync_debug_mode("default")
        wait(fence)
        torch.cuda.set_sync_debug_mode("error")

    monkeypatch.setattr(Fence, "wait", allowed)
    shaped = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1.0}}
    asks = [
        ask(random_prompt(40, 0), 30, n=3, min_tokens=30, stop_ids=frozenset([2]), **shaped),
        ask(random_prompt(300, 1), 30, prompt_from=0),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        replies = generate(engine, asks, steps_between=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(reply.tokens) for reply in replies] == [30] * 4


def test_no_request_waits_for_a_kernel_to_compile(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1280, "head_dim": 64}  # Of no other test.
    model = save_model(tmp_path / "model", **SHAPE | sizes)
    folder = save_adapter(model, tmp_path / "adapter", **OPTIONS["everything"])
    adapters = AdapterConfig(str(tmp_path / "shelf"))
    digest, compiled = store_adapter(model, folder, tmp_path / "shelf"), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **facts: compiled.append(facts["repr"])
    )
    engine = start_engine(model, adapters=adapters, warm_up=True, **FAST | {"slots": 160})
    assert any("_expand_gated" in kernel for kernel in compiled)
    compiled.clear()
    for identity in Identity(), Identity(adapter=digest):
        lone = [ask(random_prompt(length, length), 3) for length in (1, 30, 60, 90, 120, 300, 3000)]
        stairs = [ask(random_prompt(20, index), 200) for index in range(150)]
        kin = [ask(random_prompt(2000, 0) + fields["prompt"], 60) for fields in stairs[:40]]
        for asks in *([fields] for fields in lone), crowd(), stairs, kin:
            generate(engine, [fields | {"identity": identity} for fields in asks], steps_between=1)
    assert not compiled, "\n".join(compiled)


@pytest.mark.parametrize("words", [1, 16384, 16385, 1 << 20])
def test_an_upload_neither_waits_for_the_device_nor_sees_later_changes(words):
    values, device, busy = (
        np.arange(words, dtype=np.int32),
        torch.device("cuda"),
        torch.cuda.Event(),
    )
    upload(values, device)  # Allocations may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 30)
    busy.record()
    sent = upload(values, device)
    assert not busy.query()
    values[:] = -1
    assert sent.tolist() == list(range(words))


def test_float32_takes_the_reference_kernels_and_equals_transformers(tiny):
    prompt = random_prompt(50, 0)
    (reply,) = generate(start_engine(tiny, device="cuda", dtype="float32"), [ask(prompt, 20)])
    assert reply.tokens == Reference(tiny).greedy(prompt, 20)


@pytest.mark.parametrize("options", [{}, {"step_tokens": 100}], ids=["graphs", "chunks"])
def test_adapters_are_as_near_float32_as_pefts_bfloat16_is(model, options, tmp_path):
    names = ["everything", "all-linear", "patterns", "rslora", "head"]
    folders = [save_adapter(model, tmp_path / n, strength=0.02, **OPTIONS[n]) for n in names]
    digests = [store_adapter(model, folder, tmp_path / "shelf") for folder in folders] + [""]
    adapters = AdapterConfig(str(tmp_path / "shelf"), slots=3)
    engine = start_engine(model, adapters=adapters, **FAST | options)
    asks = [a | {"identity": Identity(adapter=digests[i % 6])} for i, a in enumerate(crowd())]
    # The second time, each size of step has its graph.
    runs = [generate(engine, asks, steps_between=2) for _ in range(2)]
    for index, folder in enumerate([*folders, None]):
        exact, rounded = (
            adapted(model, folder, dtype=d, device="cuda") for d in (torch.float32, torch.bfloat16)
        )
        ours, theirs = [], []
        for replies in runs:
            for fields, reply in list(zip(asks, replies, strict=True))[index::6]:
                tokens, count = fields["prompt"] + reply.tokens, len(reply.logprobs)
                truth = exact.logprobs(tokens)[-count:]
                ours.append((torch.tensor(reply.logprobs) - truth).abs())
                theirs.append((rounded.logprobs(tokens)[-count:] - truth).abs())
        assert torch.cat(ours).mean() < 1.3 * torch.cat(theirs).mean(), folder
