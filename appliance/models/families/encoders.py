"""Encoders of BERT's kind."""

from typing import Literal

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import EncoderSpec
from appliance.models.families.dense import Config

_GELU_APPROXIMATIONS: dict[str, Literal["none", "tanh"]] = {
    "gelu": "none",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
}


def bert(config: Config) -> EncoderSpec:
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.hidden_act not in _GELU_APPROXIMATIONS or not is_absolute or config.is_decoder:
        raise StartError("an encoder needs GELU and absolute positions: choose another model")
    return EncoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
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
