"""Every family against `transformers`: in chunks, past the window, and with a warm cache."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.transformers_backend.weights import TransformersWeights
from appliance.protocol.request import Identity
from appliance.weight_sync.files import read_files
from appliance.weight_sync.staging import Staging, combine
from tests.support.adapters import adapted, save_adapter, store_adapter
from tests.support.drafters import add_mtp, hot_requests, watch_drafts
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import (
    AWKWARD,
    BACKEND_FAMILIES,
    FAMILIES,
    edit_config,
    edit_tensors,
    save_family,
)
from tests.support.models import save_model


def chat_requests():
    prefix = random_prompt(90, 0)
    return [ask(prefix, 30, prompt_from=0), ask([*prefix[:70], 5], 6), ask([7], 30)]


@pytest.mark.parametrize("name", FAMILIES | BACKEND_FAMILIES)
def test_each_family(name, tmp_path):
    reference = save_family(tmp_path, name)
    requests = chat_requests()
    engine = start_engine(tmp_path, step_tokens=27, depth=2, warm_up=True)
    assert {name: t.tolist() for name, t in engine.registry.read(engine.registry.first)} == {
        name: t.tolist() for name, t in engine.registry.weights.tensors.items()
    }
    assert not read_model(str(tmp_path), Settings())[0].pooling
    cold = generate(engine, requests)
    assert_equal_to_reference(reference, requests, cold)
    requests = [
        ask(fields["prompt"] + r.tokens, 5) for fields, r in zip(requests, cold, strict=True)
    ]
    warm = generate(engine, requests)
    assert_equal_to_reference(reference, requests, warm)
    assert [reply.last.cached_tokens for reply in warm] == [119, 76, 30]


@pytest.mark.parametrize("context", [100, 512])
def test_longrope_takes_the_factors_for_the_servers_context(context, tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5} | factors
    reference = save_family(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=100
    )
    requests = [ask(random_prompt(context - 20, 0), 9, prompt_from=0)]
    engine = start_engine(tmp_path, flags={"context_length": context})
    assert_equal_to_reference(reference, requests, generate(engine, requests))


def test_mxfp4_experts(tmp_path):
    reference = save_family(tmp_path, "gpt-oss", hidden_size=64, intermediate_size=96)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            groups = count, outputs, inputs // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(
                256, (*groups, 16), dtype=torch.uint8
            )
            scales = tensors[f"{name}_scales"] = torch.randint(121, 124, groups, dtype=torch.uint8)
            reference.model.get_parameter(name).data = convert_moe_packed_tensors(
                blocks, scales
            ).float()

    edit_tensors(tmp_path, pack)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_equal_to_reference(
        reference, chat_requests(), generate(start_engine(tmp_path), chat_requests())
    )


def test_a_model_with_sliding_windows_and_drafts_and_too_few_window_pages(tmp_path):
    reference = save_family(tmp_path, "gemma3")
    prefix = random_prompt(5, 0) * 30
    requests = [ask([*prefix[: 19 * i], i], 30) for i in range(8)]
    engine = start_engine(
        tmp_path, "STANDALONE", tmp_path, swa_full_tokens_ratio=0.02, step_tokens=40, depth=2
    )
    replies = generate(engine, requests, steps_between=2)
    assert_equal_to_reference(reference, requests, replies)
    assert engine.info.group_tokens == {"sliding_window": 160}
    assert any(r.accepted for r in replies) and any(r.last.cached_tokens for r in replies)


def test_an_mtp_heads_logits_are_the_references(tmp_path, monkeypatch):
    reference = add_mtp(tmp_path, save_family(tmp_path, "deepseek v3").model)
    engine = start_engine(tmp_path, "NEXTN", step_tokens=16, depth=2)
    requests = hot_requests([])
    seen = watch_drafts(engine, monkeypatch)
    replies = generate(engine, requests, steps_between=5)
    assert [r.tokens for r in replies] == [
        r.tokens for r in generate(start_engine(tmp_path), requests)
    ]
    assert all(0 < reply.accepted < reply.drafts for reply in replies)
    for tokens, drafts, logits in seen[::3]:
        torch.testing.assert_close(logits, reference(tokens, drafts), atol=1e-3, rtol=0)


def test_routed_experts_are_reported_for_cached_and_preempted_positions_too(tmp_path):
    model = save_family(tmp_path, "qwen3 moe").model
    engine = start_engine(
        tmp_path, records_routed_experts=True, step_tokens=16, max_total_tokens=144, depth=2
    )
    generate(engine, chat_requests()[:1])
    requests = [
        ask(random_prompt(41, 0), 30, n=3, temperature=1.0) | {"returns_routed_experts": True}
    ]
    replies = generate(engine, requests)
    assert replies[0].last.cached_tokens == 40 and any(r.last.preemptions for r in replies)
    for reply in replies:
        out = model(
            torch.tensor([requests[0]["prompt"] + reply.tokens[:-1]]), output_router_logits=True
        )
        expected = torch.stack(out.router_logits, 1).topk(3).indices
        assert np.frombuffer(reply.routed_experts, np.int32).tolist() == expected.flatten().tolist()


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("phi3", ["qkv_proj", "gate_up_proj", "down_proj"]),
        ("gemma2", ["embed_tokens", "k_proj", "lm_head"]),
        ("olmo2", ["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]),
        ("smollm3", ["q_proj", "v_proj", "up_proj"]),
        ("qwen2 moe", ["q_proj", "o_proj"]),
        (
            "gemma4 small",
            ["q_proj", "v_proj", "up_proj", "per_layer_projection", "per_layer_model_projection"],
        ),
        ("gemma4 moe", ["k_proj", "v_proj", "o_proj"]),
        ("muse glimmer", ["gate_proj", "k_proj"]),
        ("opt", ["k_proj", "out_proj", "fc1"]),
        ("cohere", "all-linear"),
        ("deepseek v2", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_adapters_of_the_dense_layers_equal_peft(name, modules, tmp_path):
    base = tmp_path / "base"
    store = tmp_path / "store"
    save_family(base, name)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=modules)
    requests = [
        fields | {"identity": Identity(adapter=store_adapter(base, folder, store))}
        for fields in chat_requests()
    ]
    replies = generate(start_engine(base, adapters=AdapterConfig(str(store), slots=1)), requests)
    assert_equal_to_reference(adapted(base, folder), requests, replies)


@pytest.mark.parametrize(
    "name", ["mistral", "granite moe", "deepseek v3", "gpt-oss", "gemma4 moe", "gpt2", "olmoe"]
)
def test_a_trainers_state_dict_replaces_the_weights(name, tmp_path):
    reference = save_family(tmp_path, name)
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
    assert {each.cells is None for each in staged.values()} == {
        name == "mistral"
    }  # It has no pages.
    engine.registry.commit(engine.registry.first, staged, [staging])
    engine.scheduler.kv.take_back(pages)
    assert_equal_to_reference(reference, chat_requests(), generate(engine, chat_requests()))


@pytest.mark.parametrize(
    ("name", "flags"),
    [("olmo2", {}), ("smollm3", {}), ("ministral3", {}), ("olmo2", {"is_embedding": True})],
)
def test_weight_versions_from_the_transformers_backend_fit_the_native_family(name, flags, tmp_path):
    """Release 0.1.0 ran these on the backend. A stored version is known by these two values."""
    save_family(tmp_path, name)
    native = start_engine(tmp_path, flags=flags).registry
    backend = start_engine(tmp_path, flags=flags | {"model_impl": "transformers"}).registry
    assert isinstance(backend.weights, TransformersWeights)
    assert not isinstance(native.weights, TransformersWeights)
    assert native.first.origin == backend.first.origin
    assert native.fingerprint == backend.fingerprint


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mistral", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("mistral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("deepseek v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("mixtral", {"num_local_experts": 6}, "config.json implies"),
        ("gpt2", {"n_layer": 4}, "lacks transformer.h.3"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_named(name, changes, words, tmp_path):
    save_family(tmp_path, name)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartError, match=words):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("kind", "architecture", "block"),
    [
        ("llama4", "Llama4ForConditionalGeneration", "chunked attention"),
        ("llama4_text", "Llama4ForCausalLM", "chunked attention"),
        ("whisper", "WhisperForConditionalGeneration", "an encoder with cross-attention"),
        ("deepseek_v4", "DeepseekV4ForCausalLM", "compressed sparse attention"),
        ("glm_moe_dsa", "GlmMoeDsaForCausalLM", "MLA with an indexer"),
        ("mamba", "MambaForCausalLM", "layers"),
        ("glm_ocr", "GlmOcrForConditionalGeneration", "a text model of the type 'glm_ocr_text'"),
    ],
)
def test_a_model_is_refused_with_the_block_that_we_lack(kind, architecture, block, tmp_path):
    AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=f"since it needs {block}"):
        read_model(str(tmp_path), Settings())


def test_gemma4s_checkpoint_may_have_kv_weights_in_the_layers_that_share_kv(tmp_path):
    reference = save_family(tmp_path, "gemma4 small")

    def add(tensors):
        for name in "k_proj", "v_proj", "k_norm":
            source = tensors[f"model.layers.0.self_attn.{name}.weight"]
            tensors[f"model.layers.2.self_attn.{name}.weight"] = source.clone()

    edit_tensors(tmp_path, add)
    engine = start_engine(tmp_path, "NGRAM")
    assert [len(pool) for pool in engine.runner.state.kv.pools] == [1, 1]  # Of its four layers.
    assert_equal_to_reference(reference, chat_requests(), generate(engine, chat_requests()))


def test_gemma4_with_a_context_inside_its_window(tmp_path):
    reference = save_family(tmp_path, "gemma4")
    requests = [ask(random_prompt(12, 0), 8, prompt_from=0)]
    engine = start_engine(tmp_path, flags={"context_length": 21})
    assert_equal_to_reference(reference, requests, generate(engine, requests))


def test_the_backend_runs_our_linear_layers_norms_and_experts(tmp_path):
    save_family(tmp_path, "olmoe")
    layers = start_engine(tmp_path).registry.weights.module.model.layers
    kinds = {type(module).__name__ for module in layers.modules()}
    assert {"LinearPart", "RMSNorm", "StackedExperts"} <= kinds
    assert not kinds & {"Linear", "OlmoeRMSNorm", "OlmoeExperts"}


def test_the_backend_fuses_an_mlp_only_if_it_is_of_the_usual_kind(tmp_path, monkeypatch):
    def num_fused():
        engine = start_engine(tmp_path, flags={"model_impl": "transformers"})
        return sum(
            type(each).__name__ == "GatedMLP" for each in engine.registry.weights.module.modules()
        )

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-100, 100))

    save_model(tmp_path, num_hidden_layers=2)
    assert num_fused() == 2
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", clamped)
    assert num_fused() == 0


def test_buffers_that_old_files_saved_are_skipped(tmp_path):
    reference = save_family(tmp_path, "gpt2")
    old = {"bias": torch.ones(1, 1, 4, 4).bool(), "masked_bias": torch.tensor(-1e4)}
    edit_tensors(tmp_path, lambda t: t.update({f"transformer.h.0.attn.{k}": old[k] for k in old}))
    engine = start_engine(tmp_path)
    read = read_files([str(tmp_path / "model.safetensors")], engine.registry.weights.table_name)
    assert dict(read).keys() == engine.registry.weights.tensors.keys()
    assert_equal_to_reference(reference, chat_requests(), generate(engine, chat_requests()))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
UNSUPPORTED_BY_BACKEND = {
    "bloom": {},
    "gptj": {"rotary_dim": 4},
    "mamba": {},
    "olmo_hybrid": {},
    "gemma": {"use_bidirectional_attention": True},
    "roberta": {"is_decoder": True, "num_key_value_heads": 6, "pad_token_id": 1},
    "olmo": {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 64}},
}


@pytest.mark.parametrize(
    ("kind", "more"), UNSUPPORTED_BY_BACKEND.items(), ids=list(UNSUPPORTED_BY_BACKEND)
)
def test_a_decoder_that_cannot_use_our_attention_is_refused(kind, more, tmp_path):
    save_model(tmp_path, kind, **AWKWARD | more)
    with pytest.raises(StartError, match="not supported"):
        start_engine(tmp_path)
