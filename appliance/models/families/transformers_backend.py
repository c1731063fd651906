"""Any other decoder of `transformers`: only what its KV looks like."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, DecoderSpec, MlpSpec, RopeSpec
from appliance.models.families.dense import Config, windowed_layers


def architecture_of(model_type: str) -> str | None:
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


def describe(config: Config) -> DecoderSpec:
    """`ForeignDecoder` checks all this against what the model's layers do."""
    names = "num_attention_heads", "hidden_size", "num_hidden_layers", "max_position_embeddings"
    if lacking := [name for name in names if not getattr(config, name, None)]:
        raise StartError(f"{config.architectures[0]} is not supported: it has no {lacking[0]}")
    for name in "is_encoder_decoder", "add_cross_attention", "kv_lora_rank", "alibi":
        if getattr(config, name, None):
            raise StartError(f"{config.architectures[0]} is not supported with {name}")
    if "longrope" in str(getattr(config, "rope_parameters", "")):  # It goes by the batch's longest.
        raise StartError(f"{config.architectures[0]} is not supported with longrope")
    heads, hidden, layers, positions = (getattr(config, name) for name in names)
    attention = AttentionSpec(
        heads,
        getattr(config, "num_key_value_heads", None) or heads,
        getattr(config, "head_dim", None) or hidden // heads,
        cap=getattr(config, "attn_logit_softcapping", None) or 0,
    )
    windowed = windowed_layers(config)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=hidden,
        layers=layers,
        attention=attention,
        mlp=MlpSpec(getattr(config, "intermediate_size", None) or 4 * hidden),
        rope=RopeSpec(0, 0),
        norm_eps=0,
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        max_positions=positions,
        window=config.sliding_window if windowed else 0,
        windowed=windowed,
        uses_transformers_backend=True,
    )
