"""W8A8 against `transformers` with rounded inputs, and the choice between it and weight-only."""

import logging

import pytest
import torch

from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.layout import column_parallel
from appliance.config.parallel import ParallelConfig
from appliance.config.quantization import WeightFormat
from appliance.config.sharding import Section
from appliance.engine.quantization_choice import choose_quantization, quantization_methods
from appliance.layers.parameters import Parameters
from appliance.layers.quantization import quantized_method
from appliance.protocol.request import Identity
from appliance.runner.sleep import ReleasableMemory
from tests.support.adapters import adapted, save_adapter, store_adapter
from tests.support.compressed import W8A8_SCHEMES, save_compressed
from tests.support.engine import ask, engine_config, generate, random_prompt, start_engine
from tests.support.families import edit_tensors
from tests.support.models import Reference, save_model
from tests.support.quantized import (
    FORMATS,
    INT8_DYNAMIC,
    INT8_STATIC,
    MIXED_FORMATS,
    save_quantized,
)
from tests.support.quantized_comparison import logprobs_following
from tests.support.quantized_inputs import RecordedInputs, input_rounding

PROMPT = random_prompt(40, 0)
REQUEST = ask(PROMPT, 0, prompt_from=0)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), "qwen2")


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    return save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **sizes)


def assert_rounds_as(reference, recorder, engine, request=REQUEST):
    with recorder:
        expected = reference.logprobs(PROMPT).tolist()
    assert logprobs_following(recorder.rows, engine, request) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model", ["dense", "with_experts"])
@pytest.mark.parametrize(
    ("name", "flag", "group_size"),
    [
        ("fp8 at load", "fp8", 0),
        ("fp8 by tensor", None, 0),
        ("fp8 by block", "w8a8_fp8", 64),
        ("fp8 by row", "w8a8_fp8", 0),  # The checkpoint is weight-only.
    ],
)
def test_each_format_rounds_its_inputs(request, tmp_path, model, name, flag, group_size):
    base = request.getfixturevalue(model)
    packed, plain = save_quantized(base, tmp_path, FORMATS[name] or {"quant_method": "fbgemm_fp8"})
    recorder = RecordedInputs(input_rounding(packed, plain, group_size))
    engine = start_engine(packed if FORMATS[name] else base, flags={"quantization": flag})
    assert engine.info.quantization_methods == ["w8a8_fp8"]
    assert_rounds_as(Reference(plain), recorder, engine)


@pytest.mark.parametrize("model", ["dense", "with_experts"])
@pytest.mark.parametrize("config", [INT8_DYNAMIC, INT8_STATIC], ids=["dynamic", "static"])
def test_int8_rounds_its_inputs(request, tmp_path, model, config):
    """compressed-tensors is no reference for dynamic scales: it divides by 127.5, and not 127."""
    packed, plain = save_quantized(request.getfixturevalue(model), tmp_path, config)
    engine = start_engine(packed, flags={"quantization": "w8a8_int8"})
    assert_rounds_as(Reference(plain), RecordedInputs(input_rounding(packed, plain)), engine)


@pytest.mark.parametrize("name", W8A8_SCHEMES)
def test_compressed_tensors_equal_transformers_on_the_same_files(dense, tmp_path, name):
    packed, _ = save_compressed(dense, tmp_path, W8A8_SCHEMES[name])
    assert_rounds_as(Reference(packed), RecordedInputs(), start_engine(packed))


def test_the_comparison_tells_weight_only_and_other_scales_apart(dense, tmp_path):
    packed, plain = save_quantized(dense, tmp_path, FORMATS["fp8 by block"])
    for flag, group_size in ("w8a16_fp8", 64), (None, 0):
        recorder = RecordedInputs(input_rounding(packed, plain, group_size))
        engine = start_engine(packed, flags={"quantization": flag})
        with pytest.raises(AssertionError):
            assert_rounds_as(Reference(plain), recorder, engine)


def test_fbgemm_clips_activations_at_its_bound(dense, tmp_path):
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5}
    packed, plain = save_quantized(dense, tmp_path, config)
    recorder = RecordedInputs(input_rounding(packed, plain, bound=1.5))
    assert_rounds_as(Reference(plain), recorder, start_engine(packed))


def test_an_adapter_reads_inputs_that_are_not_rounded(dense, tmp_path):
    packed, plain = save_quantized(dense, tmp_path, *MIXED_FORMATS["modelopt"])
    adapter = save_adapter(dense, tmp_path / "adapter", target_modules="all-linear")
    identity = Identity(adapter=store_adapter(packed, adapter, tmp_path / "store"))
    engine = start_engine(packed, adapters=AdapterConfig(str(tmp_path / "store")))
    recorder = RecordedInputs(input_rounding(packed, plain))
    assert_rounds_as(adapted(plain, adapter), recorder, engine, REQUEST | {"identity": identity})


def test_static_scales_outlast_sleep(with_experts, tmp_path):
    packed, plain = save_quantized(with_experts, tmp_path, FORMATS["fp8 by tensor"])
    engine = start_engine(packed)
    memory = ReleasableMemory(engine.registry.weights.tensors.values(), [])
    memory.release("weights")
    memory.resume("weights")
    assert_rounds_as(Reference(plain), RecordedInputs(input_rounding(packed, plain)), engine)


def test_a_scale_that_was_never_calibrated_is_refused_unless_unused(dense, tmp_path):
    packed, plain = save_quantized(dense, tmp_path, FORMATS["fp8 by tensor"])
    name = "model.layers.1.mlp.up_proj.input_scale"
    edit_tensors(packed, lambda tensors: tensors[name].zero_())
    with pytest.raises(StartError, match=r"1\.mlp\.up_proj has an input scale of 0"):
        start_engine(packed)
    (reply,) = generate(start_engine(packed, flags={"quantization": "w8a16_fp8"}), [REQUEST])
    assert reply.logprobs == pytest.approx(Reference(plain).logprobs(PROMPT).tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("capability", "flag", "expected"),
    [
        ((8, 9), "fp8", "w8a8_fp8"),
        ((9, 0), "w8a8_fp8", "w8a8_fp8"),
        ((9, 0), "w8a16_fp8", "w8a16_fp8"),
        ((8, 0), "fp8", "w8a16_fp8"),
        ((8, 6), "w8a8_fp8", None),
    ],
)
def test_the_device_decides(dense, monkeypatch, caplog, capability, flag, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = engine_config(dense, flags={"quantization": flag})
    if not expected:
        with pytest.raises(StartError, match=r"w8a8_fp8 needs a GPU of compute capability 8\.9"):
            choose_quantization(config, torch.device("cuda"))
        return
    with caplog.at_level(logging.INFO):
        assert quantization_methods(choose_quantization(config, torch.device("cuda"))) == [expected]
    assert f"run as {expected}" in caplog.text


def test_a_draft_model_is_weight_only_on_an_older_gpu_too(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    packed, _ = save_quantized(dense, tmp_path, FORMATS["fp8 by tensor"])
    config = choose_quantization(engine_config(dense, "STANDALONE", packed), torch.device("cuda"))
    assert config.speculation.model.spec.quantization.schemes == ["w8a16_fp8"]


@pytest.mark.parametrize(
    ("outputs", "tp_size", "expected"),
    [
        ([[(512, 4)], [(256, 2)]], 4, 128),  # Two ranks hold each of the two heads.
        ([[(512, 8)], [(128, 2)]], 1, 128),
        ([[(512, 8)], [(128, 2)]], 2, 1),
        ([[(512, None)], [(576, None)]], 1, 1),
        ([[(192, None), (192, None)]], 1, 1),
    ],
)
def test_blocks_of_rows_are_declared_only_where_they_hold(outputs, tp_size, expected):
    modules = [
        column_parallel(str(index), "mlp", 128, *(Section(*section) for section in sections))
        for index, sections in enumerate(outputs)
    ]
    method = quantized_method(WeightFormat(method="fp8", group_size=128, block_rows=128))
    parallel = ParallelConfig(tp_size=tp_size, rank=tp_size - 1)
    params = Parameters(torch.float32, torch.device("meta"), parallel)
    assert method.create_weight(modules, params).block_rows == expected
