"""An FP8 KV cache with a checkpoint's scales, and the count of what it clips."""

import shutil

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

from appliance.config.errors import StartError
from appliance.engine import clip_monitor
from appliance.weight_sync.staging import Staging
from tests.distributed.test_offloading import on_disk, reply_to
from tests.support.engine import (
    ask,
    counter_value,
    engine_config,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import edit_config, edit_tensors, save_family
from tests.support.kv_scales import (
    RoundingCache,
    add_scales,
    enlarge_kv,
    random_scales,
    rounded_logprobs,
)
from tests.support.models import Reference
from tests.support.quantized import FORMATS, save_quantized
from tests.support.ranks import start_ranks
from tests.support.server import wait_for

PROMPT = random_prompt(40, 0)
E4M3 = {"kv_dtype": "fp8_e4m3", "step_tokens": 16}
BY_TENSOR = random_scales(num_layers=2, num_heads=1)
BY_HEAD = random_scales(num_layers=2, num_heads=2)
ONES = torch.ones_like(BY_TENSOR)


@pytest.fixture
def large(tiny, tmp_path):
    """A small Llama whose keys and values reach several thousand."""
    return enlarge_kv(shutil.copytree(tiny, tmp_path / "large"))


@pytest.fixture(autouse=True)
def polls_at_each_step(monkeypatch):
    monkeypatch.setattr(clip_monitor, "_POLL_SECONDS", 0)


def assert_near(logprobs, expected):
    """FP8 itself errs by ten times as much. Float32's noise may tip a value to the next code."""
    assert (torch.tensor(logprobs) - expected).abs().mean() < 2e-3


def assert_rounds_as(engine, reference, cache):
    (reply,) = generate(engine, [ask(PROMPT, 5, prompt_from=0)])
    assert_near(reply.logprobs, rounded_logprobs(reference, PROMPT + reply.tokens, cache))


def num_clipped(engine):
    engine.loop.step()
    return counter_value(engine.metrics.clipped_kv)


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_compressed_tensors_equal_transformers_on_the_same_files(large, strategy):
    """The weights are not quantized."""
    fp8 = {"type": "float", "num_bits": 8, "strategy": strategy}
    model = Reference(large).model
    apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=fp8))
    scales = BY_TENSOR if strategy == "tensor" else BY_HEAD
    for layer, pair in zip(model.model.layers, scales, strict=True):
        attention = layer.self_attn
        for stored, scale in zip([attention.k_scale, attention.v_scale], pair, strict=True):
            stored.data.copy_(scale.view_as(stored))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(large)
    compressor.update_config(large)

    engine = start_engine(large, **E4M3)
    (reply,) = generate(engine, [ask(PROMPT, 5, prompt_from=0)])
    assert_near(reply.logprobs, Reference(large).logprobs(PROMPT + reply.tokens))
    assert num_clipped(engine) == 0


def test_modelopts_scales_beside_unquantized_weights(large):
    reference = Reference(large)
    add_scales(large, BY_TENSOR, ["k_proj.k_scale", "v_proj.v_scale"])
    config = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
    edit_config(large, quantization_config=config)
    assert_rounds_as(start_engine(large, **E4M3), reference, RoundingCache(BY_TENSOR))
    dummy = start_engine(large, dummy_weights=True, **E4M3)
    assert len(generate(dummy, [ask(PROMPT, 2)])[0].tokens) == 2


def test_one_scale_for_keys_and_values_that_the_config_does_not_mention(large, tmp_path):
    packed, plain = save_quantized(large, tmp_path, FORMATS["fp8 by tensor"])
    add_scales(packed, BY_TENSOR, ["kv_scale"])
    cache = RoundingCache(BY_TENSOR[:, [0, 0]])
    engine = start_engine(packed, flags={"quantization": "w8a16_fp8"}, **E4M3)
    assert_rounds_as(engine, Reference(plain), cache)


@pytest.mark.parametrize("family", ["gemma2", "gpt-oss"])
def test_scales_with_windows_soft_caps_and_sinks(tmp_path, family):
    save_family(tmp_path, family)
    reference = Reference(enlarge_kv(tmp_path))
    scales = random_scales(num_layers=3, num_heads=2)
    engine = start_engine(add_scales(tmp_path, scales), **E4M3)
    assert_rounds_as(engine, reference, RoundingCache(scales))


def test_other_caches_use_no_scales_and_neither_does_a_query(large):
    reference = Reference(large)
    add_scales(large, BY_HEAD)
    add_scales(large, BY_TENSOR, ["q_scale", "prob_scale"])
    add_scales(large, 0 * ONES, ["k_zero_point", "v_zero_point"])
    (reply,) = generate(start_engine(large), [ask(PROMPT, 0, prompt_from=0)])
    assert_near(reply.logprobs, reference.logprobs(PROMPT))
    engine = start_engine(large, kv_dtype="fp8_e5m2")
    assert_rounds_as(engine, reference, RoundingCache(ONES, torch.float8_e5m2))
    assert num_clipped(engine) == 0
    assert_rounds_as(start_engine(large, **E4M3), reference, RoundingCache(BY_HEAD))


def test_clipping_is_counted_and_logged_once_but_not_in_the_warm_up(large, caplog):
    cache = RoundingCache(ONES)
    expected = rounded_logprobs(Reference(large), PROMPT, cache)
    engine = start_engine(large, warm_up=True, **E4M3)
    assert num_clipped(engine) == 0
    assert "clipped" not in caplog.text
    (reply,) = generate(engine, [ask(PROMPT, 1, prompt_from=0)])
    assert_near(reply.logprobs[:-1], expected)
    assert num_clipped(engine) == cache.num_clipped > 1000
    (warning,) = [record.message for record in caplog.records if "clipped" in record.message]
    assert "use --kv-cache-dtype auto or fp8_e5m2" in warning


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"pp_size": 2}])
def test_each_rank_has_its_own_scales_and_all_are_counted(large, sizes):
    scales = BY_HEAD / 10  # Too small, so that some values are clipped.
    cache = RoundingCache(scales)
    expected = rounded_logprobs(Reference(large), PROMPT, cache)
    assert cache.num_clipped > 100
    with start_ranks(sizes, add_scales(large, scales), warm_up=True, **E4M3) as engine:
        (reply,) = generate(engine, [ask(PROMPT, 1, prompt_from=0)])
        assert_near(reply.logprobs[:-1], expected)
        wait_for(lambda: num_clipped(engine) == cache.num_clipped)


def test_pages_on_disk_serve_only_equal_scales(large, tmp_path):
    def num_cached_tokens(scales):
        engine = start_engine(add_scales(large, scales), **E4M3 | on_disk(tmp_path / "cache"))
        return reply_to(engine, PROMPT).last.cached_tokens

    assert [num_cached_tokens(scales) for scales in (BY_HEAD, BY_HEAD, 2 * BY_HEAD)] == [0, 32, 0]


def test_a_weight_update_ignores_scales(large):
    engine = start_engine(add_scales(large, BY_HEAD), **E4M3)
    staging = Staging(engine.registry.weights, engine.runner.kv_pool)
    staging.put_all(list(load_file(large / "model.safetensors").items()))
    assert staging.tensors.keys() == engine.registry.weights.tensors.keys()
    assert not any(name.endswith("_scale") for name in staging.tensors)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("k_scale", [0.0], "is not a positive number"),
        ("v_proj.v_scale", [1.0, torch.nan], "is not a positive number"),
        ("k_scale", [1.0] * 16, "has 16 scales"),
        ("v_zero_point", [3.0], "is not 0"),
    ],
)
def test_scales_that_cannot_be_used_are_refused_by_name(large, name, values, message):
    name = f"model.layers.1.self_attn.{name}"
    edit_tensors(large, lambda tensors: tensors.update({name: torch.tensor(values)}))
    with pytest.raises(StartError, match=f"{name} {message}.*fp8_e5m2"):
        start_engine(large, **E4M3)


def test_mla_refuses_scales_other_than_one(tmp_path):
    save_family(tmp_path, "deepseek v3")
    engine = start_engine(add_scales(tmp_path, ONES), **E4M3)
    assert len(generate(engine, [ask(PROMPT, 2)])[0].tokens) == 2
    with pytest.raises(StartError, match=r"k_scale is a KV scale, which MLA does not support"):
        start_engine(add_scales(tmp_path, BY_TENSOR), **E4M3)
    config = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(StartError, match="kv_cache_scheme, whose scales MLA does not support"):
        engine_config(tmp_path, flags={"kv_cache_dtype": "fp8_e4m3"})
