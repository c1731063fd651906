"""What a model's config says of its computation, beyond its tensors' names and shapes."""

import math
from typing import Any

from appliance.config.model import ModelInfo, RopeSpec

Traits = dict[str, Any]
_ROBERTAS = ("roberta", "xlm-roberta")


def traits_of_config(config: dict[str, Any], is_encoder: bool) -> Traits:
    """In one spelling, and with the defaults that `transformers` gives to what is left out."""
    given = {name: value for name, value in config.items() if value is not None}
    names = "model_type", "num_hidden_layers", "num_attention_heads", "quantization_config"
    traits = {name: given.get(name) for name in names}
    activation = given.get("hidden_act", "gelu" if is_encoder else "silu")
    synonyms = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}
    traits["hidden_act"] = synonyms.get(activation, activation)
    if is_encoder:
        return traits | {
            "layer_norm_eps": given.get("layer_norm_eps", 1e-12),
            "position_embedding_type": given.get("position_embedding_type", "absolute"),
            "is_decoder": given.get("is_decoder", False),
            # RoBERTa counts its positions from there.
            "pad_token_id": given.get("pad_token_id", 1)
            if traits["model_type"] in _ROBERTAS
            else None,
        }
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    return traits | {
        "rms_norm_eps": given.get("rms_norm_eps", 1e-6),
        "tie_word_embeddings": given.get("tie_word_embeddings", False),
        "attention_bias": given.get("attention_bias", False),
        "mlp_bias": given.get("mlp_bias", False),
        "use_sliding_window": _slides(given),
        "rope_theta": given.get("rope_theta", rope.get("rope_theta", 10_000)),
        "partial_rotary_factor": (given | rope).get("partial_rotary_factor", 1),
        "rope_scaling": _scaling(rope, given.get("max_position_embeddings")),
    }


def traits_of_model(model: ModelInfo) -> Traits:
    """As it is served, and so after `--json-model-override-args`."""
    spec = model.spec
    config: dict[str, Any] = {
        "model_type": model.model_type,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.attention.heads,
        "rms_norm_eps": spec.norm_eps,
        "layer_norm_eps": spec.norm_eps,
        "tie_word_embeddings": spec.tied_embeddings,
        "attention_bias": spec.attention.output_bias,
        "mlp_bias": spec.mlp.bias,
        "rope_parameters": _parameters(spec.rope),
    }
    if encoder := spec.encoder:
        config["hidden_act"] = "gelu" if encoder.gelu == "none" else "gelu_new"
        config["pad_token_id"] = encoder.first_position - 1
    return traits_of_config(config, bool(encoder))


def _slides(config: dict[str, Any]) -> bool:
    if "layer_types" in config:
        return "sliding_attention" in config["layer_types"]
    has_window_layers = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)
    return bool(config.get("use_sliding_window") and has_window_layers)


def _parameters(rope: RopeSpec) -> dict[str, Any]:
    return {
        "rope_type": rope.kind,
        "rope_theta": rope.theta,
        "factor": rope.factor,
        "original_max_position_embeddings": rope.original_positions,
        "low_freq_factor": rope.slow,
        "high_freq_factor": rope.fast,
        "beta_slow": rope.slow,
        "beta_fast": rope.fast,
        "truncate": rope.whole_dims,
        "attention_factor": rope.magnitude,
    }


def _scaling(rope: dict[str, Any], positions: Any) -> dict[str, Any] | None:
    """Only the parameters that its kind uses."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    original = rope.get("original_max_position_embeddings", positions)
    scaling = {"rope_type": kind, "factor": rope.get("factor")}
    if kind == "llama3":
        scaling |= {name: rope.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    if kind == "yarn":
        scaling["factor"] = factor = rope.get("factor") or positions / original
        growth = 0.1 * math.log(max(factor, 1.0))
        magnitude = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            magnitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
        scaling |= {
            "beta_slow": rope.get("beta_slow") or 1,
            "beta_fast": rope.get("beta_fast") or 32,
            "truncate": rope.get("truncate", True),
            "attention_factor": rope.get("attention_factor") or magnitude,
        }
    if kind in ("llama3", "yarn"):
        scaling["original_max_position_embeddings"] = original
    return None if kind == "default" else scaling
