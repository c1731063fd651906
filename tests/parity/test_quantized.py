"""Each quantized format against `transformers` on the weights that it stands for."""

import json
import logging
import warnings

import pytest
import torch
from compressed_tensors.quantization.quant_scheme import NVFP4
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.model import MoESpec
from appliance.kernels import reference
from appliance.kernels.reference.quantized import dequantize
from appliance.models.moe_checkpoints import unstack_experts
from appliance.protocol.commands import RefusedError
from appliance.protocol.request import Identity
from appliance.weight_sync.staging import Staging
from tests.support.adapters import adapted, save_adapter, store_adapter
from tests.support.compressed import (
    FP8_BY_ROW,
    INT4,
    SCHEMES,
    save_compressed,
    unpack_fp4_in_float32,
)
from tests.support.engine import ask, engine_config, generate, random_prompt, start_engine
from tests.support.families import edit_config, edit_tensors, save_family
from tests.support.models import Reference, save_model
from tests.support.quantized import FORMATS, MIXED_FORMATS, save_quantized, weight_only_flags

PROMPT = random_prompt(40, 0)
NO_GPTQ_KEYS = {"bits": None, "group_size": None, "desc_act": None}


@pytest.fixture(autouse=True)
def exact_fp4(monkeypatch):
    unpack_fp4_in_float32(monkeypatch)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("biased"), "qwen2")


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_equals_its_dequantized_weights(biased, tmp_path, name):
    packed, plain = save_quantized(biased, tmp_path, FORMATS[name])
    engine = start_engine(packed, flags=weight_only_flags(name))
    (reply,) = generate(engine, [ask(PROMPT, 10, prompt_from=0)])
    expected = Reference(plain).logprobs(PROMPT + reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)
    down = engine.registry.weights.tensors["model.layers.0.mlp.down_proj.weight"]
    assert down.nbytes == 64 * 96 // (1 if "8" in name else 2)
    if FORMATS[name]:
        staging = Staging(engine.registry.weights, engine.runner.kv_pool)
        with pytest.raises(RefusedError, match="quantized"):
            staging.put("model.norm.weight", torch.ones(64))


def assert_equals_reference(packed, reference, **options):
    (reply,) = generate(start_engine(packed, **options), [ask(PROMPT, 3, prompt_from=0)])
    expected = reference.logprobs(PROMPT + reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", MIXED_FORMATS)
def test_each_module_has_the_format_that_the_config_gives_it(biased, tmp_path, name):
    packed, plain = save_quantized(biased, tmp_path, *MIXED_FORMATS[name])
    assert_equals_reference(packed, Reference(plain), flags=weight_only_flags(name))


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    """Three families of MoE, each in a folder of its name."""
    folder = tmp_path_factory.mktemp("experts")
    save_family(folder / "deepseek", "deepseek v3", **MLA_SIZES)
    save_model(folder / "mixtral", "mixtral", num_local_experts=3)
    save_model(folder / "qwen", "qwen3_moe", moe_intermediate_size=32, **QWEN_EXPERTS)
    return folder


@pytest.mark.parametrize(
    "name", ["gptq dynamic", "auto-round as gptq", "modelopt", "modelopt mixed"]
)
def test_experts_have_the_format_that_the_config_gives_them(with_experts, tmp_path, name):
    packed, plain = save_quantized(with_experts / "qwen", tmp_path, *MIXED_FORMATS[name])
    assert_equals_reference(packed, Reference(plain), flags=weight_only_flags(name))


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors_equal_transformers_on_the_same_files(biased, tmp_path, name):
    packed, _ = save_compressed(biased, tmp_path, SCHEMES[name])
    assert len(engine_config(packed).model.spec.quantization.formats) == len(SCHEMES[name])
    flags = {"quantization": "compressed-tensors"}
    assert_equals_reference(packed, Reference(packed), flags=flags)


def test_4_bit_activations_are_not_computed(biased, tmp_path, caplog):
    group = {key: arguments.model_dump() for key, arguments in NVFP4.items()}
    packed, plain = save_compressed(biased, tmp_path, [group | {"targets": ["Linear"]}])
    with caplog.at_level(logging.INFO):
        assert_equals_reference(packed, Reference(plain))
    assert "w4a16_nvfp4, which is weight-only" in caplog.text


def test_compressed_tensors_that_are_padded_to_whole_words(tmp_path):
    save_family(tmp_path / "base", "mistral")  # Its MLP has a width of 50.
    packed, _ = save_compressed(tmp_path / "base", tmp_path, SCHEMES["w4a16 by row, asymmetric"])
    assert_equals_reference(packed, Reference(packed))


def test_weight_only_fp8_applies_no_activation_or_kv_scales(biased, tmp_path):
    fp8 = {"type": "float", "strategy": "tensor"}
    group = {"targets": ["Linear"], "weights": FP8_BY_ROW, "input_activations": fp8}
    packed, plain = save_compressed(biased, tmp_path, [group])
    config = json.loads((packed / "config.json").read_text())["quantization_config"]
    assert config["format"] == "float-quantized"
    edit_config(packed, quantization_config=config | {"kv_cache_scheme": fp8})
    scales = {f"model.layers.0.self_attn.{part}_scale": torch.ones(1) / 3 for part in "kv"}
    edit_tensors(packed, lambda tensors: tensors.update(scales))
    assert_equals_reference(packed, Reference(plain), flags=weight_only_flags("fp8"))


@pytest.mark.parametrize("name", ["w4a16 by group", "w4a16 by group, asymmetric"])
def test_compressed_tensors_with_act_order(biased, tmp_path, name):
    packed, plain = save_compressed(biased, tmp_path, SCHEMES[name], has_g_idx=True)
    assert_equals_reference(packed, Reference(plain))


@pytest.mark.parametrize(
    ("family", "groups"),
    [
        ("deepseek", SCHEMES["several groups"]),
        ("qwen", SCHEMES["w4a16 by group, asymmetric"]),
        ("deepseek", SCHEMES["nvfp4"]),
        ("qwen", SCHEMES["mxfp4"]),
        ("qwen", SCHEMES["w8a16 by row"]),
        ("mixtral", [{"targets": [r"re:.*block_sparse_moe.*\.w[13]$"], "weights": INT4}]),
    ],
)
def test_compressed_experts(with_experts, tmp_path, family, groups):
    packed, plain = save_compressed(with_experts / family, tmp_path, groups)
    assert_equals_reference(packed, Reference(plain))


@pytest.mark.parametrize("name", ["several groups", "gptq dynamic", "nvfp4", "w8a16 by row"])
def test_an_adapter_on_quantized_weights_equals_peft(biased, tmp_path, name):
    if name in SCHEMES:
        packed, plain = save_compressed(biased, tmp_path, SCHEMES[name])
    else:
        packed, plain = save_quantized(biased, tmp_path, *MIXED_FORMATS[name])
    adapter = save_adapter(biased, tmp_path / "adapter", target_modules="all-linear")
    identity = Identity(adapter=store_adapter(packed, adapter, tmp_path / "store"))
    engine = start_engine(packed, adapters=AdapterConfig(str(tmp_path / "store")))
    (reply,) = generate(engine, [ask(PROMPT, 3, prompt_from=0) | {"identity": identity}])
    expected = adapted(plain, adapter).logprobs(PROMPT + reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
MLA_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}


@pytest.mark.parametrize(
    ("name", "num_dense_layers"), [("fp8 by block", 1), ("awq", 1), ("gptq reordered", 3)]
)
def test_quantized_mla_and_experts_equal_their_dequantized_weights(
    name, num_dense_layers, tmp_path
):
    base = tmp_path / "base"
    save_family(base, "deepseek v3", first_k_dense_replace=num_dense_layers, **MLA_SIZES)
    packed, plain = save_quantized(base, tmp_path, FORMATS[name])
    engine = start_engine(packed, flags=weight_only_flags(name))
    (reply,) = generate(engine, [ask(PROMPT, 10, prompt_from=0)])
    expected = Reference(plain).logprobs(PROMPT + reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("group_size", "gathers"), [(32, True), (-1, False)])
def test_act_order_gathers_inputs_only_if_it_moves_some(
    biased, tmp_path, monkeypatch, group_size, gathers
):
    config = FORMATS["gptq reordered"] | {"group_size": group_size}
    packed, plain = save_quantized(biased, tmp_path, config)
    has_order = set()
    quantized_linear = reference.quantized_linear

    def watched(x, weight, bias):
        has_order.add(weight.order is not None)
        return quantized_linear(x, weight, bias)

    monkeypatch.setattr(reference, "quantized_linear", watched)
    (reply,) = generate(start_engine(packed), [ask(PROMPT, 0, prompt_from=0)])
    assert reply.logprobs == pytest.approx(Reference(plain).logprobs(PROMPT).tolist(), abs=1e-3)
    assert has_order == {gathers}


@pytest.mark.parametrize("name", FORMATS)
def test_dummy_weights_are_small_and_run(biased, tmp_path, monkeypatch, name):
    packed, _ = save_quantized(biased, tmp_path, FORMATS[name])
    weights = []
    monkeypatch.setattr(reference, "repack", lambda weight, _: weights.append(weight) or weight)
    engine = start_engine(packed, flags={"quantization": name.split()[0]}, dummy_weights=True)
    assert weights
    for weight in weights:
        values = dequantize(weight, slice(None))
        assert -2e-3 < values.min() < -2e-4 < 2e-4 < values.max() < 2e-3
        assert weight.input_scales is None or weight.input_scales.min() > 0
    (reply,) = generate(engine, [ask(PROMPT, 2, prompt_from=0)])
    assert torch.tensor(reply.logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fp8_kv_equals_a_reference_that_rounds_its_cache(tiny, name, dtype):
    class Rounding(DynamicCache):
        def update(self, keys, values, *args, **options):
            return super().update(
                keys.to(dtype).float(), values.to(dtype).float(), *args, **options
            )

    engine = start_engine(tiny, kv_dtype=name, step_tokens=16)
    assert engine.info.kv_bytes * 4 == start_engine(tiny).info.kv_bytes
    generate(engine, [ask([*PROMPT[:21], 5], 1)])
    (reply,) = generate(engine, [ask(PROMPT, 10)])
    ids = torch.tensor([PROMPT + reply.tokens])
    with warnings.catch_warnings(action="ignore"):  # Newer releases rename the argument.
        logits = Reference(tiny).model(ids, past_key_values=Rounding()).logits
    logits = logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(1)[range(10), reply.tokens].tolist()
    assert (reply.logprobs, reply.last.cached_tokens) == (pytest.approx(expected, abs=1e-3), 21)

    staging = Staging(
        engine.registry.weights, engine.runner.kv_pool
    )  # Weights cannot wait in such pages.
    assert staging.pages_for(list(engine.registry.weights.tensors)) == 0


@pytest.mark.parametrize(
    ("changes", "flag", "message"),
    [
        ({"bits": 3}, None, "bits 3"),
        ({"bits": 8}, None, "config.json"),
        ({"group_size": 24}, None, "groups of 24"),
        ({"group_size": 64}, None, "groups differ in size"),
        ({"dynamic": {"-:.*down.*": {}}}, None, "down_proj.* config.json implies no such"),
        ({"desc_act": False}, None, "its g_idx has another group size, or act-order"),
        ({"checkpoint_format": "marlin"}, None, "checkpoint_format 'marlin'"),
        ({"quant_method": "bitsandbytes"}, None, "'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, None, "version 'gemv'"),
        ({"quant_method": "awq", "desc_act": False}, None, "config.json"),
        ({"quant_method": "fp8"} | NO_GPTQ_KEYS, None, "config.json"),
        ({"quant_method": "compressed-tensors"} | NO_GPTQ_KEYS, None, "incomplete"),
        ({}, "fp8", "the checkpoint is gptq"),
        ({}, "w8a8_fp8", "the checkpoint is gptq"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(biased, tmp_path, changes, flag, message):
    packed, _ = save_quantized(biased, tmp_path, FORMATS["gptq reordered"])
    values = json.loads((packed / "config.json").read_text())
    values["quantization_config"] |= changes
    (packed / "config.json").write_text(json.dumps(values))
    with pytest.raises(StartError, match=message):
        start_engine(packed, flags={"quantization": flag})


def test_tensors_that_disagree_with_the_config_are_refused(biased, tmp_path):
    packed, _ = save_quantized(biased, tmp_path, FORMATS["gptq reordered"])
    tensors = {name: t.clone() for name, t in load_file(packed / "model.safetensors").items()}
    name = "model.layers.0.self_attn.k_proj.g_idx"
    save_file(tensors | {name: tensors[name].flip(0)}, packed / "model.safetensors")
    with pytest.raises(StartError, match="another g_idx"):
        start_engine(packed)
    with pytest.raises(StartError, match="is not quantized"):
        start_engine(biased, flags={"quantization": "awq"})


ALIGNED = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
ALIGNED_FAMILIES = {
    "gemma4": ALIGNED | {"global_head_dim": 32},
    "ministral3": ALIGNED,
    "muse glimmer": ALIGNED,
    "glm-4.7-flash": MLA_SIZES,
    "kimi k2.5": MLA_SIZES,
    "minimax m2": ALIGNED,
    "cohere": ALIGNED,
    "olmoe": ALIGNED | {"num_key_value_heads": 4},
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma4", "awq"),
        ("ministral3", "fp8 by tensor"),
        ("muse glimmer", "modelopt nvfp4"),
        ("glm-4.7-flash", "fp8 by row"),
        ("kimi k2.5", "gptq"),
        ("minimax m2", "fp8 by row"),
        ("cohere", "gptq reordered"),
        ("olmoe", "awq"),
        ("olmoe", "fp8 at load"),
    ],
)
def test_other_families_and_the_transformers_backend(tmp_path, family, name):
    save_family(tmp_path / "base", family, **ALIGNED_FAMILIES[family])
    if family == "kimi k2.5":  # As it is published, and not as `transformers` saves it.
        edit_tensors(tmp_path / "base", _as_published_kimi)
    packed, plain = save_quantized(tmp_path / "base", tmp_path, FORMATS[name])
    if family == "kimi k2.5":
        config = json.loads((packed / "config.json").read_text())
        config["text_config"] |= {
            "model_type": "kimi_k2",
            "quantization_config": config.pop("quantization_config"),
        }
        (packed / "config.json").write_text(json.dumps(config))
    assert_equals_reference(packed, Reference(plain), flags=weight_only_flags(name))


@pytest.mark.long
def test_gemma4s_experts_which_quantizers_save_one_by_one(tmp_path):
    base = tmp_path / "base"
    model = save_family(
        base, "gemma4 moe", moe_intermediate_size=32, **ALIGNED_FAMILIES["gemma4"]
    ).model
    stacked = [name for name, _ in model.named_parameters() if ".experts." in name]

    def unstack(tensors):
        spec = MoESpec(7, 3, 32)
        for name in stacked:
            tensors.update(
                (k, v.clone()) for k, v in unstack_experts(name, tensors.pop(name), spec)
            )

    edit_tensors(base, unstack)
    formats = {"router": None, "": FORMATS["awq"]}
    packed, plain = save_quantized(base, tmp_path, FORMATS["awq"], formats)

    def stack(tensors):
        for name in stacked:
            prefix, _, parts = name.removesuffix("_proj").rpartition(".")
            names = [
                f"{prefix}.{i}.{part}_proj.weight" for i in range(7) for part in parts.split("_")
            ]
            tensors[name] = torch.cat([*map(tensors.pop, names)]).unflatten(0, (7, -1))

    edit_tensors(plain, stack)
    assert_equals_reference(packed, Reference(plain))


def _as_published_kimi(tensors):
    for name in [name for name in tensors if name.startswith("language_model")]:
        tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)
