"""Each quantized format against `transformers` on the weights that it stands for."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from appliance.config.errors import StartError
from appliance.config.model import QuantSpec
from appliance.kernels import reference
from appliance.layers.quantization import check_device
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.staging import Staging
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.families import save_family
from tests.support.models import Reference, save_model
from tests.support.quantized import FORMATS, save_quantized

PROMPT = random_prompt(40, 0)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("biased"), "qwen2")


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_equals_its_dequantized_weights(biased, tmp_path, name):
    packed, plain = save_quantized(biased, tmp_path, FORMATS[name])
    engine = start_engine(packed, flags={"quantization": name.split()[0]})
    (reply,) = generate(engine, [ask(PROMPT, 10, prompt_from=0)])
    expected = Reference(plain).logprobs(PROMPT + reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)
    down = engine.registry.weights.tensors["model.layers.0.mlp.down_proj.weight"]
    assert down.nbytes == 64 * 96 // (1 if "fp8" in name else 2)
    with pytest.raises(RefusedError, match="quantized"):
        Staging(engine.registry.weights, engine.runner.kv_pool).put(
            "model.norm.weight", torch.ones(64)
        )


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
    (reply,) = generate(start_engine(packed), [ask(PROMPT, 10, prompt_from=0)])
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


def test_a_method_names_the_gpu_that_it_needs(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    check_device(QuantSpec("awq"), gpu)
    check_device(QuantSpec("fp8"), torch.device("cpu"))
    with pytest.raises(StartError, match=r"FP8 needs a GPU of compute capability 8\.9"):
        check_device(QuantSpec("fp8"), gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    check_device(QuantSpec("fp8"), gpu)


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
        ({"bits": 8}, None, "bits 8"),
        ({"group_size": 24}, None, "groups of 24"),
        ({"group_size": 64}, None, "groups differ in size"),
        ({"dynamic": {"-:.*down.*": {}}}, None, "has dynamic"),
        ({"checkpoint_format": "marlin"}, None, "checkpoint_format 'marlin'"),
        ({"quant_method": "bitsandbytes"}, None, "'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, None, "version 'gemv'"),
        ({"quant_method": "awq"}, None, "config.json"),
        ({"quant_method": "fp8"}, None, "config.json"),
        ({"quant_method": "compressed-tensors"}, None, "incomplete"),
        ({}, "fp8", "the checkpoint is gptq"),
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
