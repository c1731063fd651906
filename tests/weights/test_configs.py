"""Which configs a checkpoint may have."""

import json
import shutil

import pytest

from admin.weights.checkpoints import accepted_traits, find_checkpoint
from appliance.config.admin import ImportConfig
from appliance.config.settings import Settings
from appliance.launch.model_files import read_model
from appliance.web.errors import ApiError
from tests.support.models import save_model
from tests.support.weights import assert_serves

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}


def rewrite(source, target, changes):
    """None removes a key."""
    config = json.loads((source / "config.json").read_text()) | changes
    (target / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )


def test_a_checkpoint_that_computes_otherwise_is_refused(server, keyless, root, truth):
    folder = shutil.copytree(root / "one", root / "reconfigured")

    def load(**changes):
        rewrite(root / "one", folder, changes)
        body = {"model_path": str(folder), "weight_version": "respelt"}
        return keyless.post("/update_weights_from_disk", json=body)

    for cause, changes in [
        ("tie_word_embeddings", {"tie_word_embeddings": False}),
        ("tie_word_embeddings", {"tie_word_embeddings": None}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("attention_bias", {"attention_bias": True}),
        ("mlp_bias", {"mlp_bias": True}),
        ("rms_norm_eps", {"rms_norm_eps": 0.1}),
        ("quantization_config", {"quantization_config": {"quant_method": "fp8"}}),
        ("use_sliding_window", {"layer_types": ["sliding_attention"] * 2}),
        ("rope_theta", {"rope_parameters": {"rope_theta": 5}}),
        ("rope_theta", {"rope_parameters": None, "rope_theta": 5}),
        ("rope_scaling", {"rope_parameters": {"rope_type": "linear", "factor": 4}}),
        ("rope_scaling", {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4}}),
        ("partial_rotary_factor", {"partial_rotary_factor": 0.5}),
        ("cannot be read", {"rope_parameters": "linear"}),
    ]:
        response = load(**changes)
        assert (response.status_code, cause in response.json()["message"]) == (400, True), cause
    assert_serves(server, "default", truth["default"].logprobs)
    harmless = {"hidden_act": "swish", "mlp_bias": None, "use_cache": False, "dtype": "bfloat16"}
    assert load(rope_parameters=None, rope_theta=10_000, **harmless).status_code == 200
    assert_serves(server, "respelt", truth["one"].logprobs)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("scaling", [{"type": "linear"}, {"type": "yarn"}, LLAMA3 | ORIGINAL])
def test_a_checkpoint_may_have_the_starts_overrides_or_lack_them(kind, scaling, tmp_path):
    start = save_model(tmp_path / "start", kind)
    folder = shutil.copytree(start, tmp_path / "saved")
    overrides = {"rope_scaling": scaling | {"factor": 4.0}, "rms_norm_eps": 0.01}
    model, _ = read_model(str(start), Settings(json_model_override_args=overrides))
    config = ImportConfig(model, str(start), [], [str(tmp_path)], [], 0, 0, 0)

    def find(changes):
        rewrite(start, folder, changes)
        return find_checkpoint(str(folder), config, accepted_traits(model))

    respelt = {"rope_parameters": overrides["rope_scaling"]}
    assert find({}) == find(overrides) == find(respelt) == [str(folder / "model.safetensors")]
    with pytest.raises(ApiError, match="rope_scaling"):
        find({"rope_scaling": scaling | {"factor": 2.0}})
