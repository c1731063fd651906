"""Decoders with one MLP in each layer."""

from typing import Any, Literal

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import (
    Activation,
    AttentionSpec,
    DecoderSpec,
    EagleSpec,
    MlpSpec,
    Scales,
)
from appliance.models.families.rotary import read_rope

Config = Any  # A `transformers.PretrainedConfig`, whose attributes differ by family.


def llama(config: Config) -> DecoderSpec:
    heads, positions = config.num_attention_heads, config.max_position_embeddings
    if heads % (kv_heads := config.num_key_value_heads or heads):
        raise StartError(f"num_key_value_heads must divide the {heads} heads: check config.json")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    bias, ropes = getattr(config, "attention_bias", False), config.rope_parameters
    rope = read_rope(ropes.get("full_attention", ropes), dim, positions)
    if rope.kind == "yarn":  # Model cards add YaRN to a config and leave its length as it was.
        positions = max(positions, int(rope.original_positions * rope.factor))
    activation = Activation(_activation(config))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        attention=AttentionSpec(heads, kv_heads, dim, qkv_bias=bias, output_bias=bias),
        mlp=MlpSpec(config.intermediate_size, getattr(config, "mlp_bias", False), activation),
        rope=rope,
        norm_eps=getattr(config, "rms_norm_eps", 1e-6),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        max_positions=positions,
    )


def windowed_layers(config: Config) -> frozenset[int]:
    """With a window and no `layer_types`, every layer has the window."""
    window, count = getattr(config, "sliding_window", None), config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise StartError(f"layers of the type {min(unknown)!r} are not supported")
    return frozenset(i for i in range(count) if window and kinds[i] == "sliding_attention")


def mistral(config: Config) -> DecoderSpec:
    windowed = windowed_layers(config)
    return replace(
        llama(config), window=config.sliding_window if windowed else 0, windowed=windowed
    )


def qwen2(config: Config) -> DecoderSpec:
    return mistral(config).with_attention(qkv_bias=True, output_bias=False).with_mlp(bias=False)


def qwen3(config: Config) -> DecoderSpec:
    return mistral(config).with_attention(qk_norm=True).with_mlp(bias=False)


def phi3(config: Config) -> DecoderSpec:
    return replace(mistral(config), is_joined=True)


def granite(config: Config) -> DecoderSpec:
    scales = Scales(
        input=config.embedding_multiplier,
        residual=config.residual_multiplier,
        logits=1 / config.logits_scaling,
    )
    return replace(llama(config), scales=scales).with_attention(scale=config.attention_multiplier)


def gemma2(config: Config) -> DecoderSpec:
    if config.use_bidirectional_attention:
        raise StartError("use_bidirectional_attention is not supported: choose a causal model")
    scales = Scales(config.hidden_size**0.5, logit_cap=config.final_logit_softcapping or 0)
    return replace(mistral(config), norm="rms + 1", block="sandwich", scales=scales).with_attention(
        scale=config.query_pre_attn_scalar**-0.5, cap=config.attn_logit_softcapping or 0
    )


def gemma3(config: Config) -> DecoderSpec:
    spec = gemma2(config).with_attention(qk_norm=True, cap=0)
    local = config.rope_parameters["sliding_attention"]
    return replace(spec, window_rope=read_rope(local, spec.rope.dims, spec.max_positions))


def stablelm(config: Config) -> DecoderSpec:
    spec = replace(
        llama(config),
        norm="layer",
        norm_eps=config.layer_norm_eps,
        block="parallel" if config.use_parallel_residual else "serial",
    )
    return spec.with_attention(qkv_bias=config.use_qkv_bias, head_norms=config.qk_layernorm)


def eagle3(config: Config, main: DecoderSpec) -> DecoderSpec:
    spec, options = llama(config), getattr(config, "eagle_config", None) or {}
    after = options.get("eagle_aux_hidden_state_layer_ids")  # These name layers by their outputs.
    layers = tuple(i + 1 for i in after) if after else (2, main.layers // 2, main.layers - 3)
    sizes = [(each.hidden_size, each.vocab_size) for each in (spec, main)]
    if spec.layers != 1 or sizes[0] != sizes[1] or not set(layers) <= set(range(main.layers)):
        raise StartError(
            "the draft model is not an EAGLE-3 head for this model: it must have one layer, a "
            f"width of {main.hidden_size:,} and a vocabulary of {main.vocab_size:,}, and read "
            f"from the model's {main.layers} layers"
        )
    if not options.get("use_aux_hidden_state", True):
        raise StartError("use_aux_hidden_state is off: choose a head that reads three layers")
    known = getattr(config, "draft_vocab_size", None) or spec.vocab_size
    return replace(spec, eagle=EagleSpec(layers, known))


def _activation(config: Config) -> Literal["silu", "gelu"]:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name in ("silu", "swish"):
        return "silu"
    if name in ("gelu_pytorch_tanh", "gelu_new"):
        return "gelu"
    raise StartError(f"the activation {name!r} is not supported: SiLU and GELU's tanh form are")
