"""Which format a quantization config gives each module, and what is refused with no weights."""

import json
import logging

import msgspec
import pytest
from transformers import AutoConfig

from appliance.config.errors import StartError
from appliance.config.model import ModelInfo
from appliance.config.parallel import ParallelConfig
from appliance.config.parallel_checks import check_model
from appliance.config.settings import Settings
from appliance.models.families.moe import mtp
from appliance.models.files.model_info import open_checkpoint
from tests.support.quantized import AUTO_ROUND, FORMATS, MODELOPT_FILE

GPTQ = FORMATS["gptq"]
AWQ = FORMATS["awq"]
FP8 = FORMATS["fp8 by tensor"]
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
E4M3 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
MOE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 12}
DOWN = "model.layers.0.mlp.down_proj"


def group(weights=INT4, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": weights} | more


def compressed(*groups, **more):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {f"group_{i}": one for i, one in enumerate(groups or [group()])},
        "ignore": ["lm_head"],
    } | more


def fp8_with(activations):
    return compressed(group(E4M3, input_activations=activations), format="float-quantized")


def int8_with(weights, activations):
    return compressed(group(weights, input_activations=activations), format="int-quantized")


def modelopt_mixed(name, algorithm):
    layers = {name: {"quant_algo": algorithm}}
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.fixture
def read(tmp_path):
    """Returns the function that reads a folder with only a config.json."""

    def read(config, model=(), **flags):
        values = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | SIZES
        values |= dict(model) | {"quantization_config": config}
        (tmp_path / "config.json").write_text(json.dumps(values))
        return open_checkpoint(str(tmp_path), Settings(**flags)).info

    return read


def unquantized(info):
    """The layers whose `down_proj` is not quantized."""
    format_of = info.spec.quantization.format_of
    return [i for i in range(2) if not format_of(f"model.layers.{i}.mlp.down_proj")]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ({"quant_method": "gguf"}, "'gguf' is not supported"),
        ({"group_size": 64, "bits": 4}, "no quant_method, as from MLX"),
        (compressed(group(INT4 | {"num_bits": 3})), "INT3 weights with 16-bit activations"),
        (compressed(group(input_activations=INT8)), "INT4 weights with INT8 activations"),
        (compressed(group(INT8), format="int-quantized"), "format 'int-quantized'"),
        (int8_with(INT8, INT8 | {"strategy": "tensor", "symmetric": False}), "symmetric False"),
        (int8_with(INT8 | {"symmetric": False}, INT8), "symmetric False"),
        (int8_with(INT8 | {"group_size": 128}, INT8), "group_size 128"),
        (compressed(group(input_activations=E4M3)), "INT4 weights with FP8 activations"),
        (compressed(group(None, input_activations=E4M3)), "16-bit weights with FP8 activations"),
        (compressed(group(NVFP4), format="mxfp4-pack-quantized"), "format 'mxfp4-pack-quantized'"),
        (compressed(group(NVFP4 | {"group_size": 64}), format=None), "group_size 64"),
        (compressed(group(NVFP4, input_activations=E4M3)), "FP4 weights with FP8 activations"),
        (compressed(group(), group(INT8 | {"num_bits": 6}, [DOWN])), "INT6 weights"),
        (compressed(group(E4M3), format="mxfp8-quantized"), "format 'mxfp8-quantized'"),
        (fp8_with(E4M3 | {"symmetric": False}), "symmetric False"),
        (fp8_with(E4M3 | {"strategy": "channel"}), "strategy 'channel'"),
        (fp8_with(E4M3 | {"dynamic": True, "group_size": 32}), "activations in groups of 32"),
        (compressed(format="marlin-24"), "format 'marlin-24'"),
        (compressed(group(output_activations=E4M3)), "output_activations"),
        (compressed(group(INT4 | {"dynamic": True})), "dynamic True"),
        (compressed(group(INT4 | {"group_size": 16})), "groups of 16"),
        (compressed(group(INT4 | {"strategy": "tensor"})), "strategy 'tensor'"),
        (compressed(group(INT4 | {"scale_dtype": "torch.uint8"})), "scale_dtype"),
        (compressed(group(E4M3 | {"symmetric": False}), format="float-quantized"), "symmetric"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.*24"),
        (compressed(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(quantization_status="calibration"), "quantization_status"),
        (compressed(kv_cache_scheme=NVFP4), "kv_cache_scheme"),
        (compressed(kv_cache_scheme=E4M3 | {"dynamic": True}), "kv_cache_scheme.*dynamic"),
        (compressed(kv_cache_scheme=E4M3 | {"symmetric": False}), "kv_cache_scheme.*symmetric"),
        (compressed(kv_cache_scheme=E4M3 | {"strategy": "group"}), "kv_cache_scheme.*group"),
        (compressed(config_groups={"W4A16": ["Linear"]}), "preset 'W4A16'"),
        (compressed(ignore=[]), "a quantized lm_head"),
        (compressed(group(targets=["Linear", "Embedding"])), "a quantized model.embed_tokens"),
        (compressed(group(targets=["Conv2d"])), "selects none"),
        (compressed(ignore=["lm_head", "re:("]), r"pattern '\('"),
        (compressed(ignore=["lm_head", "re:.*k_proj"]), r"0.self_attn.k_proj \(not quantized\)"),
        (GPTQ | {"dynamic": {".*up_proj": {"group_size": 32}}}, "gate_proj.*groups of 32.*GEMM"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*down": {"adapter": {"rank": 8}}}}, "adapter"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"lm_head": True}, "lm_head True"),
        (GPTQ | {"format": "marlin"}, "format 'marlin'"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "differs"),
        (AWQ | {"format": "gemv"}, "format 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        (AUTO_ROUND | {"bits": 2}, "bits 2"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits 8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx'"),
        (AUTO_ROUND | {"backend": "gptq:marlin"}, "'gptq:marlin'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"extra_config": {DOWN: {"bits": 3}}}, "bits 3"),
        (AUTO_ROUND | {"bits": 8, "packing_format": "auto_round:auto_awq"}, "bits 8"),
        (AWQ | {"bits": 8}, "bits 8"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 4}}}, "a quantized lm_head"),
        (AUTO_ROUND | {"extra_config": {"model.embed_tokens": {"bits": 4}}}, "embed_tokens"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (modelopt_mixed(DOWN, "MXFP8"), "quant_algo 'MXFP8'"),
        (modelopt_mixed("lm_head", "NVFP4"), "a quantized lm_head"),
        (modelopt_mixed("model.embed_tokens", "FP8"), "a quantized model.embed_tokens"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "quant_algo 'W4A16_AWQ'"),
        (MODELOPT | {"kv_cache_scheme": "NVFP4"}, "kv_cache_scheme 'NVFP4'"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"a_new_option": 3}, "a_new_option 3"),
        ({"quant_method": "mxfp4", "a_new_option": 3}, "a_new_option 3"),
    ],
)
def test_what_cannot_run_is_refused_by_name(read, config, named):
    with pytest.raises(StartError, match=named):
        read(config)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for path in tmp_path, tmp_path / "model.gguf":
        with pytest.raises(StartError, match="GGUF is not supported"):
            open_checkpoint(str(path), Settings())


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (compressed(sparsity_config={"format": "dense"}, transform_config={}, version="1"), []),
        (compressed(ignore=["lm_head", DOWN]), [0]),
        (compressed(ignore=["lm_head", "model.layers.0", "re:down_proj"]), []),
        (compressed(group(targets=["re:.*self_attn", DOWN])), [1]),
        (FP8 | {"ignored_layers": ["mlp.gate", "layers.1.mlp"], "a_new_option": None}, [1]),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]}, [0, 1]),
        (AWQ | {"modules_to_not_convert": ["model.layers.0."], "do_fuse": False}, [0]),
        (AWQ | {"provider": "auto-round", "zero_point": False, "sym": True, "iters": 50}, []),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, [0, 1]),
        (GPTQ | {"block_name_to_quantize": "model.layers.1", "damp_percent": 0.1}, [0]),
        (MODELOPT | {"exclude_modules": ["model.layers.1*"]}, [1]),
    ],
)
def test_each_way_to_select_modules(read, config, expected):
    assert unquantized(read(config)) == expected


@pytest.mark.parametrize(
    ("config", "flag", "expected"),
    [
        ({"quant_method": "fp8"}, None, "dynamic"),
        ({"quant_method": "fbgemm_fp8"}, "fp8", "dynamic"),
        (FP8, "w8a8_fp8", "static"),
        (FP8, "w8a16_fp8", None),
        (MODELOPT, "modelopt", "static"),
        (MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, None, "dynamic"),
        (fp8_with(E4M3), None, "static"),
        (fp8_with(E4M3 | {"dynamic": True}), None, "dynamic"),
        (fp8_with(None), "fp8", None),
        (fp8_with(None), "w8a8_fp8", "dynamic"),
    ],
)
def test_activations_follow_the_config_and_then_the_flag(read, config, flag, expected):
    assert read(config, quantization=flag).spec.quantization.format_of(DOWN).activations == expected


def test_a_name_wins_over_an_expression_and_that_over_a_class(read):
    targets = {32: "Linear", 64: "re:.*mlp", 128: "re:.*down", 256: DOWN}
    groups = [group(INT4 | {"group_size": size}, [target]) for size, target in targets.items()]
    for ordered in groups, groups[::-1]:
        format_of = read(compressed(*ordered)).spec.quantization.format_of
        names = ["0.self_attn.o_proj", "0.mlp.up_proj", "1.mlp.down_proj", "0.mlp.down_proj"]
        assert [format_of(f"model.layers.{name}").group_size for name in names] == [*targets]


@pytest.mark.parametrize("prefix", ["model", "language_model.model", "model.language_model"])
def test_a_multimodal_config_names_its_decoder_in_any_way(read, prefix):
    text = AutoConfig.for_model("gemma3_text", **SIZES).to_dict()
    model = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    config = compressed(ignore=["lm_head", f"{prefix}.layers.1.mlp.down_proj"])
    assert unquantized(read(config, model | {"text_config": text})) == [1]


def test_a_model_with_no_head_need_not_ignore_it(read):
    config = compressed(ignore=["layers.1.mlp.down_proj"])
    model = {"architectures": ["LlamaModel"]}
    assert unquantized(read(config, model, is_embedding=True)) == [1]


def test_the_experts_of_a_layer_need_one_format(read):
    info = read(compressed(), MOE)
    assert info.spec.quantization.format_of("model.layers.1.mlp.experts.11.up_proj").bits == 4
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(info), type=ModelInfo).spec == info.spec
    with pytest.raises(StartError, match=r"experts\.11\.down_proj \(not quantized\) run as one"):
        read(compressed(ignore=["lm_head", r"re:.*experts\.11\.down"]), MOE)
    with pytest.raises(StartError, match=r"act-order.*not supported in experts"):
        read(compressed(group(INT4 | {"actorder": "group"})), MOE)


def test_an_mtp_layer_has_formats_of_its_own(read):
    model = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    model |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
    spec = mtp(read(compressed(ignore=["lm_head", r"re:.*\.2\.self_attn"]), model).spec)
    assert spec.quantization.format_of("model.layers.2.mlp.experts.3.up_proj")
    assert spec.quantization.format_of("model.layers.1.self_attn.kv_b_proj")
    assert not spec.quantization.format_of("model.layers.2.self_attn.kv_b_proj")


def test_each_module_is_checked_for_sharding_in_its_own_format(read):
    def shard(config):
        check_model(read(config).spec, ParallelConfig(tp_size=2), Settings())

    with pytest.raises(StartError, match="width of 96 into groups of 32"):
        shard(compressed())
    shard(compressed(ignore=["lm_head", "re:.*down_proj"]))
    with pytest.raises(StartError, match=r"o_proj has act-order.*cannot be sharded"):
        shard(compressed(group(INT4 | {"actorder": "group"})))


@pytest.mark.parametrize(
    "config",
    [
        compressed(kv_cache_scheme=E4M3),
        compressed(config_groups={}, format="dense", kv_cache_scheme=E4M3),
        FP8 | {"kv_cache_scheme": "static"},
        MODELOPT | {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}},
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
        {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
        compressed(
            group(), group(None, ["LlamaAttention"], input_activations=E4M3), kv_cache_scheme=E4M3
        ),
    ],
)
def test_the_log_says_when_kv_scales_are_not_used(read, config, caplog):
    with caplog.at_level(logging.INFO):
        assert read(config, kv_cache_dtype="fp8").spec.quantization.has_kv_scales
        assert "kv_cache_scheme" not in caplog.text
        read(config)
        read(config, kv_cache_dtype="fp8_e5m2")
    assert caplog.text.count("kv_cache_scheme is used only with --kv-cache-dtype fp8_e4m3") == 2


def test_a_config_may_lie_outside_quantization_config(read, tmp_path):
    assert read(None).spec.quantization is None
    assert read(None, {"compression_config": compressed()}).spec.quantization.format_of(DOWN)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT_FILE))
    assert read(None).spec.quantization.format_of(DOWN).method == "fp8"
