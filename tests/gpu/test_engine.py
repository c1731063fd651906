"""The CUDA kernels and graphs against `transformers`, and against itself without graphs."""

import os

import numpy as np
import pytest
import torch
import triton

from appliance.config.engine import AdapterConfig
from appliance.kernels.download import Fence
from appliance.kernels.upload import upload
from appliance.protocol.request import Identity, LogprobOptions
from tests.support.adapters import OPTIONS, adapted, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.gpu import SHAPE, load_references, logprob_errors
from tests.support.models import Reference, save_model

ON_GPU = {"device": "cuda", "slots": 48, "max_total_tokens": 65536}


@pytest.fixture(scope="module", params=["llama", "qwen2", "qwen3", "real"])
def model(request, tmp_path_factory):
    if request.param != "real":
        return save_model(tmp_path_factory.mktemp("model"), request.param, **SHAPE)
    return os.environ.get("TEST_MODEL_FOLDER") or pytest.skip("TEST_MODEL_FOLDER is not set")


def mixed_requests():
    """Returns requests that share prefixes of many lengths. Every other has prompt logprobs."""
    prefix = random_prompt(2500, 99)
    requests = [
        ask(prefix[: 23 * i] + random_prompt(1 + 31 * i % 70, i), 40, prompt_from=[None, 0][i % 2])
        for i in range(21)
    ]
    return [*requests, ask(prefix, 30, prompt_from=0)]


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
    engine = start_engine(model, **ON_GPU | options)
    requests = mixed_requests()
    exact, rounded = load_references(model)
    replies = generate(engine, requests, steps_between=2) + generate(engine, requests)
    assert any(reply.last.preemptions for reply in replies) == ("step_tokens" in options)
    replies += generate(engine, requests[1:2])  # One row has kernels of its own.
    for reply in replies:
        sampled = [entry.logprob for entry in reply.output_logprobs]
        assert sampled == [entry.top_logprobs[0] for entry in reply.output_logprobs]
    ours, theirs = logprob_errors(exact, rounded, [*requests, *requests, requests[1]], replies)
    print(f"error: ours {ours.mean():.4f} (worst {ours.max():.3f}), ", end="")
    print(f"transformers {theirs.mean():.4f} (worst {theirs.max():.3f})")
    assert ours.mean() < 1.2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


def test_bans_hold_while_steps_overlap_and_ranks_count_the_likelier_tokens(tmp_path):
    engine = start_engine(save_model(tmp_path, **SHAPE), **ON_GPU)
    prompt = random_prompt(30, 0)
    banned = ask(prompt, 40, allowed_ids=(5, 6), banned_sequences=((5, 5), (6, 6)))
    ranked = ask(prompt, 40, temperature=0.02) | {
        "logprob_options": LogprobOptions(20, with_ranks=True)
    }
    banned, ranked = generate(engine, [banned, ranked])
    assert banned.tokens in ([5, 6] * 20, [6, 5] * 20)
    for entry in ranked.output_logprobs:
        num_likelier = sum(each > entry.logprob for each in entry.top_logprobs)
        assert num_likelier < entry.rank
        assert min(entry.rank, 21) <= 1 + sum(each >= entry.logprob for each in entry.top_logprobs)


def test_rows_that_share_prefixes_err_no_more_than_those_that_do_not(tmp_path, monkeypatch):
    model = save_model(tmp_path, **SHAPE)
    prefixes = [random_prompt(1100, seed) for seed in range(2)]
    engine = start_engine(model, **ON_GPU)
    exact = Reference(model, torch.float32, "cuda")
    generate(engine, [ask(prefix, 1) for prefix in prefixes])
    requests = []
    for i in range(40):
        prefix = prefixes[i % 2] if i % 7 else []  # Every seventh shares nothing.
        requests.append(ask(prefix + random_prompt(9, i), 20 + i))
    plans = []
    forward = engine.runner.forward

    def recording_forward(plan, heartbeat):
        plans.append(plan)
        return forward(plan, heartbeat)

    monkeypatch.setattr(engine.runner, "forward", recording_forward)
    errors = []
    for is_shared in True, False:
        plans.clear()
        replies = generate(engine, requests, steps_between=1)
        kinds = {plan.kind for plan in plans if len(plan.prefixes) == 2}
        assert kinds == ({"decode", "prompt"} if is_shared else set())
        truths = [
            exact.logprobs(fields["prompt"] + reply.tokens)[-len(reply.tokens) :]
            for fields, reply in zip(requests, replies, strict=True)
        ]
        found = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
        errors.append((found - torch.cat(truths)).abs().mean())
        monkeypatch.setattr(engine.scheduler, "_shared_prefixes", None)
    shared_error, unshared_error = errors
    assert shared_error < 1.2 * unshared_error


def test_the_host_waits_for_the_device_only_to_retire_a_step(tmp_path, monkeypatch):
    engine = start_engine(save_model(tmp_path, **SHAPE), **ON_GPU, warm_up=True)
    wait = Fence.wait

    def allowed_wait(fence):
        torch.cuda.set_sync_debug_mode("default")
        wait(fence)
        torch.cuda.set_sync_debug_mode("error")

    monkeypatch.setattr(Fence, "wait", allowed_wait)
    sampling = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1.0}}
    requests = [
        ask(random_prompt(40, 0), 30, n=3, min_tokens=30, stop_ids=frozenset([2]), **sampling),
        ask(random_prompt(300, 1), 30, prompt_from=0),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        replies = generate(engine, requests, steps_between=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(reply.tokens) for reply in replies] == [30] * 4


def test_no_request_waits_for_a_kernel_to_compile(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1280, "head_dim": 64}  # Of no other test.
    model = save_model(tmp_path / "model", **SHAPE | sizes)
    folder = save_adapter(model, tmp_path / "adapter", **OPTIONS["everything"])
    adapters = AdapterConfig(str(tmp_path / "store"))
    digest = store_adapter(model, folder, tmp_path / "store")
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **facts: compiled.append(facts["repr"])
    )
    engine = start_engine(model, adapters=adapters, warm_up=True, **ON_GPU | {"slots": 160})
    assert any("_expand_gated" in kernel for kernel in compiled)
    compiled.clear()
    for identity in Identity(), Identity(adapter=digest):
        singles = [
            ask(random_prompt(length, length), 3) for length in (1, 30, 60, 90, 120, 300, 3000)
        ]
        many_decodes = [ask(random_prompt(20, index), 200) for index in range(150)]
        shared_prefix = [
            ask(random_prompt(2000, 0) + fields["prompt"], 60) for fields in many_decodes[:40]
        ]
        late_prompt = [*many_decodes, ask(random_prompt(1500, 1), 3)]
        batches = [[fields] for fields in singles] + [mixed_requests(), late_prompt, shared_prefix]
        for requests in batches:
            generate(
                engine, [fields | {"identity": identity} for fields in requests], steps_between=1
            )
    assert not compiled, "\n".join(compiled)


@pytest.mark.parametrize("size", [1, 16384, 16385, 1 << 20])
def test_an_upload_neither_waits_for_the_device_nor_sees_later_changes(size):
    values = np.arange(size, dtype=np.int32)
    device = torch.device("cuda")
    busy = torch.cuda.Event()
    upload(values, device)  # Allocations may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 30)
    busy.record()
    sent = upload(values, device)
    assert not busy.query()
    values[:] = -1
    assert sent.tolist() == list(range(size))


def test_float32_takes_the_reference_kernels_and_equals_transformers(tiny):
    prompt = random_prompt(50, 0)
    (reply,) = generate(start_engine(tiny, device="cuda", dtype="float32"), [ask(prompt, 20)])
    assert reply.tokens == Reference(tiny).greedy(prompt, 20)


@pytest.mark.parametrize("options", [{}, {"step_tokens": 100}], ids=["graphs", "chunks"])
def test_adapters_are_as_near_float32_as_pefts_bfloat16_is(model, options, tmp_path):
    names = ["everything", "all-linear", "patterns", "rslora", "head"]
    folders = [save_adapter(model, tmp_path / n, strength=0.02, **OPTIONS[n]) for n in names]
    digests = [store_adapter(model, folder, tmp_path / "store") for folder in folders] + [""]
    adapters = AdapterConfig(str(tmp_path / "store"), slots=3)
    engine = start_engine(model, adapters=adapters, **ON_GPU | options)
    requests = [
        a | {"identity": Identity(adapter=digests[i % 6])} for i, a in enumerate(mixed_requests())
    ]
    # The second time, each size of step has its graph.
    first, second = (generate(engine, requests, steps_between=2) for _ in range(2))
    for index, folder in enumerate([*folders, None]):
        exact = adapted(model, folder, dtype=torch.float32, device="cuda")
        rounded = adapted(model, folder, dtype=torch.bfloat16, device="cuda")
        replies = first[index::6] + second[index::6]
        ours, theirs = logprob_errors(exact, rounded, requests[index::6] * 2, replies)
        assert ours.mean() < 1.3 * theirs.mean(), folder
