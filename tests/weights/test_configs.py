"""Which `config.json` the checkpoint of a weight update may have."""

import json
import shutil

import pytest
from transformers import AutoConfig

from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.files.spec_comparison import find_difference
from tests.support.families import AWKWARD, BACKEND_FAMILIES, FAMILIES, edit_config
from tests.support.media import KINDS, MediaModel
from tests.support.weights import assert_serves

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
OPTIONS = FAMILIES | BACKEND_FAMILIES | {"llama": {}, "qwen3": {"kind": "qwen3"}}
SAVED_ELSEWHERE = {
    "transformers_version": "4.44.0",
    "architectures": ["FSDPWrapped"],
    "torch_dtype": "float16",
    "_name_or_path": "/runs/7",
    "use_cache": False,
    "pad_token_id": 3,
    "attention_dropout": 0.1,
    "unsloth_version": "2025.1",
}


def changed(values, changes):
    """A copy of `values` with changes. None removes a key, and a dotted key is a nested one."""
    values = json.loads(json.dumps(values))
    for key, value in changes.items():
        outer, _, inner = key.rpartition(".")
        target = values[outer] if outer else values
        target[inner] = value
        if value is None:
            del target[inner]
    return values


def config_checker(folder, **flags):
    """Returns the config.json, and a function that says what some changes to it alter."""
    model, _ = read_model(str(folder), Settings(load_format="dummy", **flags))
    values = json.loads((folder / "config.json").read_text())
    return values, lambda changes: find_difference(model, values, changed(values, changes))


def family_config_checker(folder, name, more=(), **flags):
    options = AWKWARD | {"vocab_size": 100, "max_position_embeddings": 512} | OPTIONS[name]
    options |= dict(more)
    rename = options.pop("rename", None)
    options.pop("is_stacked", None)
    config = AutoConfig.for_model(options.pop("kind", "llama"), **json.loads(json.dumps(options)))
    stem = type(config).__name__.removesuffix("Config").removesuffix("Text")
    usual = "GPT2LMHeadModel" if name == "gpt2" else f"{stem}ForCausalLM"
    config.architectures = config.architectures or [usual]
    config.save_pretrained(folder)
    if rename:
        edit_config(folder, architectures=[rename[0]], model_type=rename[1])
    return config_checker(folder, skip_tokenizer_init=True, **flags)


def test_a_checkpoint_that_computes_otherwise_is_refused(server, keyless, import_root, references):
    folder = shutil.copytree(import_root / "one", import_root / "reconfigured")
    values = json.loads((folder / "config.json").read_text())

    def load(**changes):
        (folder / "config.json").write_text(json.dumps(changed(values, changes)))
        body = {"model_path": str(folder), "weight_version": "respelt"}
        return keyless.post("/update_weights_from_disk", json=body)

    refused = load(rms_norm_eps=0.1)
    assert refused.status_code == 400
    assert "norm_eps is 0.1 where the served model has 1e-06" in refused.json()["message"]
    assert_serves(server, "default", references["default"].logprobs)
    harmless = {"hidden_act": "swish", "mlp_bias": None} | SAVED_ELSEWHERE
    assert load(rope_parameters=None, rope_theta=10_000, **harmless).status_code == 200
    assert_serves(server, "respelt", references["one"].logprobs)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        (
            "deepseek v3",
            {"rope_parameters.mscale": 1, "rope_parameters.mscale_all_dim": 1},
            "mscale",
        ),
        ("deepseek v2", {"rope_parameters.mscale": 1.0}, "mscale"),
        ("deepseek v3", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"query_pre_attn_scalar": 31}, "query_pre_attn_scalar"),
        ("mistral", {"sliding_window": 22}, "sliding_window"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"num_hidden_layers": 4}, "num_hidden_layers"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"rope_parameters.rope_theta": 5}, "rope_theta"),
        ("llama", {"rope_parameters": None, "rope_theta": 5}, "rope_theta"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": "linear"}, "cannot be read"),
        ("llama", {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, "model_type"),
        ("llama", {"model_type": "new", "architectures": ["NewForCausalLM"]}, "NewForCausalLM"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("cohere", {"logit_scale": 0.8}, "logit_scale"),
        ("starcoder2", {"norm_epsilon": 0.1}, "norm_epsilon"),
        ("starcoder2", {"rope_parameters.rope_theta": 5.0}, "rope_theta"),
        ("olmoe", {"clip_qkv": 2.0}, "clip_qkv"),
    ],
)
def test_a_changed_computation_is_named(family, changes, named, tmp_path):
    _, difference = family_config_checker(tmp_path, family)
    assert named in difference(changes)


@pytest.mark.parametrize("family", OPTIONS)
def test_a_config_that_is_only_saved_differently_is_accepted(family, tmp_path):
    values, difference = family_config_checker(tmp_path, family, context_length=64)
    resaved = dict(SAVED_ELSEWHERE)
    rope = values.get("rope_parameters", {})
    if "rope_theta" in rope:
        scaling = {
            key: value for key, value in rope.items() if key not in ("rope_theta", "rope_type")
        }
        resaved["rope_parameters"] = None
        resaved["rope_scaling"] = scaling | {"type": rope["rope_type"]}
        resaved["rope_theta"] = int(rope["rope_theta"])
        resaved["max_position_embeddings"] = 256
    assert difference({}) is None
    assert difference(resaved) is None


def test_a_window_counts_only_where_a_request_can_reach_past_it(tmp_path):
    _, difference = family_config_checker(tmp_path, "mistral", context_length=16)
    assert difference({"sliding_window": 16}) is None
    assert "sliding_window" in difference({"sliding_window": 15})


def test_a_model_that_is_quantized_as_it_loads_takes_16_bit_checkpoints(tmp_path):
    _, difference = family_config_checker(tmp_path, "llama", quantization="fp8")
    assert difference(SAVED_ELSEWHERE) is None
    assert "quantization" in difference({"quantization_config": {"quant_method": "fp8"}})


def test_a_classifiers_labels_keep_their_order(tmp_path):
    more = {"architectures": ["LlamaForSequenceClassification"], "id2label": {0: "no", 1: "yes"}}
    _, difference = family_config_checker(tmp_path, "llama", more)
    assert difference(SAVED_ELSEWHERE) is None
    assert "id2label" in difference({"id2label": {0: "yes", 1: "no"}})


@pytest.mark.parametrize("family", ["llama", "qwen3", "cohere"])
@pytest.mark.parametrize("scaling", [{"type": "linear"}, {"type": "yarn"}, LLAMA3 | ORIGINAL])
def test_a_checkpoint_may_have_the_starts_overrides_or_lack_them(family, scaling, tmp_path):
    overrides = {"rope_scaling": scaling | {"factor": 4.0}, "rms_norm_eps": 0.01}
    values, difference = family_config_checker(tmp_path, family, json_model_override_args=overrides)
    theta = {"rope_theta": values["rope_parameters"]["rope_theta"]}
    assert difference({}) is None
    assert difference(overrides | theta) is None
    assert difference({"rope_parameters": overrides["rope_scaling"] | theta}) is None
    assert "factor" in difference({"rope_scaling": scaling | {"factor": 2.0}} | theta)


@pytest.mark.parametrize("kind", KINDS)
def test_a_towers_settings_count(kind, tmp_path):
    MediaModel(tmp_path, kind)
    values, difference = config_checker(tmp_path)
    if "mm_vision_tower" in values:
        harmless = {"mm_vision_tower": "/elsewhere/vit"}
        harmful = {"mm_vision_select_layer": -1, "mm_vision_tower": "./other"}
    elif kind == "qwen audio":
        harmless = {"audio_config.dropout": 0.5}
        harmful = {"audio_config.activation_function": "relu"}
    elif kind == "qwen vl":
        harmless = {"vision_config.in_chans": 3, "vision_config.model_type": "qwen2_5_vl"}
        harmless |= {"text_config": None} | changed(values["text_config"], {"model_type": None})
        harmful = {"vision_config.window_size": 32, "vision_config.tokens_per_second": 2}
    else:
        harmless = {"vision_config.attention_dropout": 0.5, "vision_config.is_decoder": False}
        harmful = {"vision_config.layer_norm_eps": 0.1, "vision_config.num_attention_heads": 4}
        harmful |= {"projector_hidden_act": "relu"} if "llava" in kind else {"scale_factor": 4}
    assert difference(SAVED_ELSEWHERE | harmless) is None
    for key, value in harmful.items():
        assert key in difference({key: value})
