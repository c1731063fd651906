"""BERT's kind."""

from typing import Any, cast

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, DecoderSpec, EncoderSpec, MlpSpec, RopeSpec
from appliance.models.families.dense import Config


def bert(config: Config) -> DecoderSpec:
    gelus = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
    positions = getattr(config, "position_embedding_type", "absolute")
    if config.hidden_act not in gelus or positions != "absolute" or config.is_decoder:
        raise StartError("an encoder needs GELU and absolute positions: choose another model")
    heads, gelu = config.num_attention_heads, cast(Any, gelus[config.hidden_act])
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        attention=AttentionSpec(heads, heads, config.hidden_size // heads),
        mlp=MlpSpec(config.intermediate_size),
        rope=RopeSpec(0, 0),
        norm_eps=config.layer_norm_eps,
        tied_embeddings=True,
        max_positions=config.max_position_embeddings,
        encoder=EncoderSpec(config.type_vocab_size, 0, gelu, ("pooler.dense", "classifier")),
    )


def roberta(config: Config) -> DecoderSpec:
    spec, first = bert(config), config.pad_token_id + 1
    assert spec.encoder
    head = "classifier.dense", "classifier.out_proj"
    own = replace(spec.encoder, first_position=first, head=head)
    return replace(spec, encoder=own, max_positions=spec.max_positions - first)
