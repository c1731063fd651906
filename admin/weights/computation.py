"""What a model's config says of its computation, beyond its tensors' names and shapes."""

import math
from typing import Any

Traits = dict[str, Any]
_ROBERTAS = ("roberta", "xlm-roberta")
# Compared as they are given.
_OPTIONS = """
    hidden_activation activation_function layer_norm_epsilon layer_norm_eps num_experts_per_tok
    moe_top_k norm_topk_prob routed_scaling_factor n_group topk_group topk_method scoring_func
    embedding_multiplier residual_multiplier attention_multiplier logits_scaling logit_scale
    query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping swiglu_limit
    rope_interleave use_parallel_residual vision_feature_layer vision_feature_select_strategy
"""


def traits_of_config(config: dict[str, Any], is_encoder: bool) -> Traits:
    """In one spelling, and with the defaults that `transformers` gives to what is left out."""
    parts = (config.get("text_config") or {}), config
    given = {name: value for part in parts for name, value in part.items() if value is not None}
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
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    windowed = [i for i, kind in enumerate(given.get("layer_types", ())) if "sliding" in kind]
    has_window = bool(windowed) if "layer_types" in given else _slides(given)
    return (
        traits
        | {name: given.get(name) for name in _OPTIONS.split()}
        | {
            "rms_norm_eps": given.get("rms_norm_eps", 1e-6),
            "tie_word_embeddings": given.get("tie_word_embeddings", False),
            "attention_bias": given.get("attention_bias", False),
            "mlp_bias": given.get("mlp_bias", False),
            "use_sliding_window": has_window,
            "sliding_window": given.get("sliding_window") if has_window else None,
            "layer_types": windowed,
            "rope_local_base_freq": given.get("rope_local_base_freq", local.get("rope_theta")),
            "rope_theta": given.get("rope_theta", rope.get("rope_theta", 10_000)),
            "partial_rotary_factor": (given | rope).get("partial_rotary_factor", 1),
            "rope_scaling": _scaling(rope, given.get("max_position_embeddings")),
        }
    )


def _slides(config: dict[str, Any]) -> bool:
    if "use_sliding_window" not in config:
        return "sliding_window" in config
    has_window_layers = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)
    return bool(config["use_sliding_window"] and has_window_layers)


def _scaling(rope: dict[str, Any], positions: Any) -> dict[str, Any] | None:
    """Only the parameters that its kind uses."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    original = rope.get("original_max_position_embeddings", positions)
    scaling = {"rope_type": kind, "factor": rope.get("factor")}
    if kind == "llama3":
        scaling |= {name: rope.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    if kind == "longrope":
        scaling |= {name: rope.get(name) for name in ("short_factor", "long_factor")}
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
    return None if kind in ("default", "mrope") else scaling
