"""Encoders: BERT and its kin, and ModernBERT."""

from typing import Literal

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, EncoderSpec
from appliance.models.families.family import Config
from appliance.models.families.moe import require
from appliance.models.families.rope import read_rope

_GELU_APPROXIMATIONS: dict[str, Literal["none", "tanh"]] = {
    "gelu": "none",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
}


def bert(config: Config) -> EncoderSpec:
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.hidden_act not in _GELU_APPROXIMATIONS or not is_absolute or config.is_decoder:
        raise StartError("an encoder needs GELU and absolute positions: choose another model")
    num_heads = config.num_attention_heads
    attention = AttentionSpec(num_heads, num_heads, config.hidden_size // num_heads)
    return EncoderSpec(
        kind="bert",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        attentions=(attention,) * config.num_hidden_layers,
        intermediate_size=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.layer_norm_eps,
        num_token_types=config.type_vocab_size,
        gelu_approximation=_GELU_APPROXIMATIONS[config.hidden_act],
        classifier_modules=("pooler.dense", "classifier"),
    )


def roberta(config: Config) -> EncoderSpec:
    position_offset = config.pad_token_id + 1
    return replace(
        bert(config),
        max_positions=config.max_position_embeddings - position_offset,
        position_offset=position_offset,
        classifier_modules=("classifier.dense", "classifier.out_proj"),
    )


def modernbert(config: Config) -> EncoderSpec:
    require(config, hidden_activation=tuple(_GELU_APPROXIMATIONS), is_causal=(False,))
    require(config, classifier_activation=(config.hidden_activation,))
    num_heads = config.num_attention_heads
    head_dim = config.hidden_size // num_heads
    attentions = tuple(
        AttentionSpec(
            num_heads,
            num_heads,
            head_dim,
            rope=read_rope(config.rope_parameters[kind], head_dim, config.max_position_embeddings),
            window=config.sliding_window + 1 if kind == "sliding_attention" else 0,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        for kind in config.layer_types
    )
    parts: tuple[Literal["norm", "mlp", "classifier"], ...] = "norm", "mlp", "classifier"
    return EncoderSpec(
        kind="modernbert",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        attentions=attentions,
        intermediate_size=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.norm_eps,
        gelu_approximation=_GELU_APPROXIMATIONS[config.hidden_activation],
        biases=frozenset(part for part in parts if getattr(config, f"{part}_bias")),
    )
