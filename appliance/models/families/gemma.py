"""Gemma 2, 3 and 4."""

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import (
    Activation,
    DecoderSpec,
    EncoderSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoESpec,
    PerLayerEmbeddingSpec,
    Scales,
)
from appliance.models.families.dense import (
    attention_heads,
    mistral,
    read_activation,
    sliding_layers,
    with_windows,
)
from appliance.models.families.family import Config
from appliance.models.families.moe import require
from appliance.models.families.rope import read_rope


def gemma2(config: Config) -> DecoderSpec:
    require(config, use_bidirectional_attention=(False, None))
    return _gemma2(config)


def gemma3(config: Config) -> DecoderSpec:
    require(config, use_bidirectional_attention=(False, None))
    return _gemma3(config)


def gemma3_without_head(config: Config) -> ModelSpec:
    """Describes Gemma 3's text model, which in EmbeddingGemma is an encoder."""
    spec = _gemma3(config)
    if not config.use_bidirectional_attention:
        return spec
    require(config, hidden_activation=("gelu_pytorch_tanh",), attention_bias=(False,))
    # The config's window is the reach to each side.
    spec = spec.with_attention(sliding_layers(config), window=config.sliding_window + 1)
    return EncoderSpec(
        kind="gemma3",
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        attentions=tuple(spec.attentions.values()),
        intermediate_size=config.intermediate_size,
        max_positions=spec.max_positions,
        norm_eps=spec.norm_eps,
        gelu_approximation="tanh",
    )


def _gemma2(config: Config) -> DecoderSpec:
    spec = replace(mistral(config), norm="rms + 1", scales=_scales(config))
    return spec.with_layers(norm_placement="sandwich").with_attention(
        scale=config.query_pre_attn_scalar**-0.5, softcap=config.attn_logit_softcapping or 0
    )


def _gemma3(config: Config) -> DecoderSpec:
    spec = _gemma2(config).with_attention(qk_norm="head_rms", softcap=0)
    parameters = config.rope_parameters["sliding_attention"]
    local_rope = read_rope(parameters, spec.ropes[0].rotary_dim, spec.max_positions)
    return spec.with_attention(sliding_layers(config), rope=local_rope)


def gemma4(config: Config) -> DecoderSpec:
    if config.use_bidirectional_attention == "all":
        raise StartError("use_bidirectional_attention is not supported: choose a causal model")
    layers = tuple(_gemma4_layer(config, index) for index in range(config.num_hidden_layers))
    per_layer_embeddings = None
    if layers[0].per_layer_input_size:
        per_layer_embeddings = PerLayerEmbeddingSpec(vocab_size=config.vocab_size_per_layer_input)
    spec = DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=layers,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        per_layer_embeddings=per_layer_embeddings,
        scales=_scales(config),
    )
    # The published checkpoints have keys and values for the layers that share KV too.
    unused = tuple(
        f"layers.{index}.self_attn.{module}."
        for index, attention in spec.attentions.items()
        if attention.kv_source is not None
        for module in ("k_proj", "v_proj", "k_norm")
    )
    return with_windows(replace(spec, ignored_prefixes=unused), config)


def _gemma4_layer(config: Config, index: int) -> LayerSpec:
    layer_type = config.layer_types[index]
    heads = attention_heads(config.per_layer_config[index])
    kv_source = _kv_source(config, index)
    attention = replace(
        heads,
        rope=read_rope(
            config.rope_parameters[layer_type], heads.head_dim, config.max_position_embeddings
        ),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="head_rms",
        scale=1.0,
        norms_values=True,
        keys_are_values=config.attention_k_eq_v and layer_type == "full_attention",
        kv_source=kv_source,
    )
    is_wide = config.use_double_wide_mlp and kv_source is not None
    activation = Activation(read_activation(config))
    mlp = MlpSpec(config.intermediate_size * (2 if is_wide else 1), activation=activation)
    moe = None
    if getattr(config, "enable_moe_block", False):
        moe = MoESpec(
            config.num_experts,
            config.top_k_experts,
            config.moe_intermediate_size,
            activation=activation,
            logit_scale=config.hidden_size**-0.5,
            shared_expert=mlp,
            is_beside_mlp=True,
        )
    return LayerSpec(
        mixer=attention,
        mlp=moe or mlp,
        norm_placement="scaled",
        per_layer_input_size=getattr(config, "hidden_size_per_layer_input", 0) or 0,
    )


def _kv_source(config: Config, index: int) -> int | None:
    """Each of the last layers reads the KV of the last layer of its type that has any."""
    num_with_kv = config.num_hidden_layers - config.num_kv_shared_layers
    if index < num_with_kv:
        return None
    types = config.layer_types
    sources = [source for source in range(num_with_kv) if types[source] == types[index]]
    if not sources:
        raise StartError(
            "the model reads the KV of another model, as an assistant does: serve that one"
        )
    return sources[-1]


def _scales(config: Config) -> Scales:
    softcap = config.final_logit_softcapping or 0
    return Scales(embedding=config.hidden_size**0.5, logit_softcap=softcap)
