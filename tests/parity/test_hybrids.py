"""The families with recurrent layers against `transformers`, alone and with each feature."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from appliance.config.cache_groups import StateLimits
from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.parallel import ParallelConfig
from appliance.config.parallel_checks import check_model
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.files.spec_comparison import find_difference
from appliance.protocol.request import Identity
from appliance.weight_sync.staging import Staging, combine
from tests.support.adapters import adapted, edit, save_adapter, store_adapter
from tests.support.drafters import hot_requests, watch_drafts
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import edit_config
from tests.support.hybrids import HYBRIDS, add_mtp, save_hybrid, save_multimodal
from tests.support.models import Reference
from tests.support.quantized import FORMATS, save_quantized


def chat_requests():
    prefix = random_prompt(150, 0)
    return [ask(prefix, 70, prompt_from=0), ask([*prefix[:70], 5], 6), ask([7], 9)]


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_family_in_chunks_and_from_the_cache(name, tmp_path):
    reference = save_hybrid(tmp_path, name)
    engine = start_engine(tmp_path, step_tokens=83, depth=2, warm_up=True)
    assert {name: t.tolist() for name, t in engine.registry.read(engine.registry.first)} == {
        name: t.tolist() for name, t in engine.registry.weights.tensors.items()
    }
    requests = chat_requests()
    cold = generate(engine, requests)
    assert_equal_to_reference(reference, requests, cold)
    prompt = requests[0]["prompt"]
    next_turns = [ask(prompt + cold[0].tokens, 5), ask([*prompt[:-3], 9, 9], 5)]
    warm = generate(engine, next_turns)
    assert_equal_to_reference(reference, next_turns, warm)
    assert [reply.last.cached_tokens for reply in warm] == [176, 128]


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_family_with_drafts_and_preemptions(name, tmp_path):
    reference = save_hybrid(tmp_path / "main", name)
    # Random models seldom repeat themselves, so a bias makes n-grams guess right at times.
    few_tokens = {"logit_bias": {5: 9.0, 6: 9.0}}
    requests = [ask([5, 6, 6, 5] * (3 + 4 * i), 80, **few_tokens) for i in range(3)]
    engine = start_engine(tmp_path / "main", "NGRAM", max_total_tokens=208, depth=2)
    replies = generate(engine, requests, steps_between=2)
    assert any(reply.last.preemptions for reply in replies)
    assert 0 < sum(reply.accepted for reply in replies) < sum(reply.drafts for reply in replies)
    for fields, reply in zip(requests, replies, strict=True):
        logits = reference.logits(fields["prompt"] + reply.tokens)[len(fields["prompt"]) - 1 : -1]
        logits[:, [5, 6]] += 9.0
        assert reply.tokens == logits[:, : reference.sampled].argmax(1).tolist()
        expected = logits.log_softmax(1)[range(80), reply.tokens]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "qwen4 moe", "nemotron-h latent"])
def test_an_mtp_heads_logits_are_the_references(name, tmp_path, monkeypatch):
    reference = add_mtp(tmp_path, save_hybrid(tmp_path, name).model)
    engine = start_engine(tmp_path, "NEXTN", step_tokens=16, depth=2)
    requests = hot_requests([])
    seen = watch_drafts(engine, monkeypatch)
    replies = generate(engine, requests, steps_between=5)
    without_drafts = generate(start_engine(tmp_path), requests)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in without_drafts]
    assert all(0 < reply.accepted < reply.drafts for reply in replies)
    for tokens, drafts, logits in seen[::9]:
        torch.testing.assert_close(logits, reference(tokens, drafts), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe", "qwen4", "qwen4 moe"])
def test_a_multimodal_checkpoint_serves_its_text_model(name, tmp_path):
    reference = save_hybrid(tmp_path / "text", name)
    folder = tmp_path / "published"
    reference.model = save_multimodal(folder, tmp_path / "text").eval()
    names = load_file(folder / "model.safetensors").keys()
    assert {name.split(".")[1] for name in names} == {"language_model", "visual", "weight"}
    requests = chat_requests()[1:]
    assert_equal_to_reference(reference, requests, generate(start_engine(folder), requests))


@pytest.mark.parametrize(
    ("name", "modules", "prefix"),
    [
        ("lfm2", ["in_proj", "out_proj", "w1", "w2", "w3", "q_proj"], "model"),
        ("lfm3", "all-linear", "model"),
        ("qwen3.5", "all-linear", "model.language_model"),
        ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"], "model"),
        ("qwen4", "all-linear", "model.language_model"),
        ("qwen4 moe", ["key_proj", "value_proj", "index_qk_proj"], "model"),
        (
            "nemotron-h latent",
            ["in_proj", "o_proj", "fc1_latent_proj", "fc2_latent_proj"],
            "backbone",
        ),
        ("granite-h dense", ["in_proj", "input_linear", "output_linear"], "model"),
    ],
)
def test_adapters_equal_peft(name, modules, prefix, tmp_path):
    """`prefix` is the decoder's, in the class of model that the adapter was trained on."""
    base = tmp_path / "base"
    save_hybrid(base, name)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=modules)
    reference = adapted(base, folder)

    def rename(tensors):
        for key in list(tensors):
            tensors[re.sub(r"model\.(?=layers|hyper)", f"{prefix}.", key)] = tensors.pop(key)

    identity = Identity(adapter=store_adapter(base, edit(folder, rename), tmp_path / "store"))
    requests = [fields | {"identity": identity} for fields in chat_requests()[1:]]
    engine = start_engine(base, adapters=AdapterConfig(str(tmp_path / "store"), slots=1))
    assert_equal_to_reference(reference, requests, generate(engine, requests))


@pytest.mark.parametrize(
    "name", ["lfm2 moe", "lfm3", "qwen3-next", "qwen4 moe", "nemotron-h", "granite-h"]
)
def test_a_trainers_state_dict_replaces_the_weights(name, tmp_path):
    reference = save_hybrid(tmp_path, name)
    engine = start_engine(tmp_path)
    for parameter in reference.model.parameters():
        parameter.data += torch.randn_like(parameter) / 30
    tensors = reference.model.state_dict()
    staging = Staging(engine.registry.weights, engine.runner.kv_pool)
    staging.borrow(pages := engine.scheduler.kv.lend(staging.pages_for(list(tensors)), 0))
    for item in tensors.items():
        staging.put(*item)
    staged = combine([staging])
    assert staged.keys() == engine.registry.weights.tensors.keys()
    engine.registry.commit(engine.registry.first, staged, [staging])
    engine.scheduler.kv.take_back(pages)
    requests = chat_requests()[1:]
    assert_equal_to_reference(reference, requests, generate(engine, requests))


WIDE_DELTA = {"hidden_size": 64, "head_dim": 16, "linear_value_head_dim": 16}
WIDE_DELTA |= {"linear_key_head_dim": 16, "moe_intermediate_size": 32}
WIDE_DELTA |= {"shared_expert_intermediate_size": 32, "intermediate_size": 32}
WIDE_NEMOTRON = {"hidden_size": 64, "head_dim": 16, "mamba_head_dim": 16, "intermediate_size": 32}
WIDE_NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
HEAD_GATES = ["in_proj_a", "in_proj_b", "in_proj_ba"]


@pytest.mark.parametrize(
    ("name", "sizes", "format_", "more", "kept"),
    [
        ("qwen3.5", WIDE_DELTA, "fp8 at load", None, "in_proj_[ab]"),
        ("qwen3.5", WIDE_DELTA, "awq", {"modules_to_not_convert": HEAD_GATES}, "in_proj_[ab]"),
        ("qwen3-next", WIDE_DELTA, "fp8 by block", {"ignored_layers": HEAD_GATES}, "in_proj_ba"),
        (
            "nemotron-h",
            WIDE_NEMOTRON,
            "modelopt nvfp4",
            {"exclude_modules": ["lm_head", "backbone.layers.0.mixer.in_proj", "*.3.mixer*"]},
            r"0\.mixer\.in_proj|3\.mixer",
        ),
    ],
)
def test_quantized_checkpoints(name, sizes, format_, more, kept, tmp_path):
    """The modules that match `kept` stay as they are, as in the published checkpoints."""
    save_hybrid(tmp_path / "model", name, **sizes)
    config = FORMATS[format_] and FORMATS[format_] | more
    formats = {kept: None, "": FORMATS[format_] or FORMATS["fp8 by row"]}
    packed, plain = save_quantized(tmp_path / "model", tmp_path, config, formats)
    flags = {"quantization": "w8a16_fp8"} if "fp8" in format_ else {}
    requests = chat_requests()[1:]
    replies = generate(start_engine(packed, flags=flags), requests)
    assert_equal_to_reference(Reference(plain), requests, replies)


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, float("inf")], ids=str)
def test_a_config_may_hold_infinity_in_either_spelling(infinity, tmp_path):
    save_hybrid(tmp_path, "granite-h dense")
    edit_config(tmp_path, time_step_limit=[0.0, infinity])
    model, _ = read_model(str(tmp_path), Settings())
    values = json.loads((tmp_path / "config.json").read_text())
    assert model.spec.recurrent.max_time_step is None
    assert find_difference(model, values, values | {"use_cache": False}) is None
    assert "max_time_step is 5" in find_difference(
        model, values, values | {"time_step_limit": [0.0, 5.0]}
    )


def test_the_flags_divide_the_states_between_slots_and_snapshots(tmp_path, caplog):
    save_hybrid(tmp_path, "qwen3.5")
    limits = StateLimits(max_states=10)
    engine = start_engine(tmp_path, state_limits=limits)
    assert (engine.info.max_running_requests, engine.info.max_snapshots) == (2, 8)
    assert engine.info.state_bytes == engine.runner.state.recurrent.pool[1:].nbytes
    assert start_engine(tmp_path, state_limits=limits, slots=9).info.max_snapshots == 1
    assert "Only 1 snapshots of recurrent state fit beside 9 sequences" in caplog.text
    with pytest.raises(StartError, match="max-mamba-cache-size allows 10 recurrent states, and"):
        start_engine(tmp_path, state_limits=limits, slots=10)
    with pytest.raises(StartError, match=r"ratio allows 0 .* the 9 of --max-running-requests"):
        start_engine(tmp_path, state_limits=StateLimits(memory_ratio=1e-9), slots=9)
    with pytest.raises(StartError, match="too little memory for 1,000,000,000 recurrent states"):
        start_engine(tmp_path, state_limits=StateLimits(max_states=10**9))


def test_what_a_hybrid_cannot_do_is_named(tiny, tmp_path):
    save_hybrid(tmp_path, "qwen3.5")
    spec = read_model(str(tmp_path), Settings())[0].spec
    with pytest.raises(StartError, match="DP attention does not work with recurrent layers"):
        check_model(spec, ParallelConfig(tp_size=2, attn_dp_size=2), Settings())
    with pytest.raises(StartError, match="disaggregation-mode does not work with recurrent"):
        check_model(spec, ParallelConfig(), Settings(disaggregation_mode="prefill"))
    with pytest.raises(StartError, match="6 ranks do not divide the 2 recurrent key heads"):
        check_model(spec, ParallelConfig(tp_size=6), Settings())
    with pytest.raises(StartError, match="deterministic-inference does not work with recurrent"):
        start_engine(tmp_path, is_deterministic=True)
    with pytest.raises(StartError, match="has recurrent layers, and cannot draft"):
        start_engine(tiny, "STANDALONE", tmp_path)
    edit_config(tmp_path, layer_types=["linear_attention"] * 3)
    with pytest.raises(StartError, match="no attention in any layer"):
        start_engine(tmp_path)
