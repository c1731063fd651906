"""Decoders with one MLP in each layer."""

from typing import Literal

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import (
    Activation,
    AttentionSpec,
    DecoderSpec,
    LayerSpec,
    MlpSpec,
    Scales,
)
from appliance.models.families.family import Config
from appliance.models.families.rope import read_rope


def attention_heads(config: Config) -> AttentionSpec:
    """Describes attention with the config's heads, and nothing else."""
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise StartError(
            f"num_key_value_heads must divide the {num_heads} heads: check config.json"
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return AttentionSpec(num_heads, num_kv_heads, head_dim)


def llama(config: Config, intermediate_size: int | None = None) -> DecoderSpec:
    """Describes Llama. `intermediate_size` replaces the config's."""
    heads = attention_heads(config)
    if config.num_hidden_layers < 1:
        raise StartError("num_hidden_layers must be at least 1: check config.json")
    max_positions = config.max_position_embeddings
    rope_parameters = config.rope_parameters.get("full_attention", config.rope_parameters)
    rope = read_rope(rope_parameters, heads.head_dim, max_positions)
    if rope.kind == "yarn":  # Model cards add YaRN to a config and leave its length as it was.
        max_positions = max(max_positions, int(rope.original_max_positions * rope.factor))
    bias = getattr(config, "attention_bias", False)
    attention = replace(heads, rope=rope, qkv_bias=bias, output_bias=bias)
    mlp = MlpSpec(
        intermediate_size or config.intermediate_size,
        bias=getattr(config, "mlp_bias", False),
        activation=Activation(read_activation(config)),
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=(LayerSpec(mixer=attention, mlp=mlp),) * config.num_hidden_layers,
        max_positions=max_positions,
        norm_eps=getattr(config, "rms_norm_eps", 1e-6),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
    )


def sliding_layers(config: Config) -> list[int]:
    """Returns the layers with a sliding window. With a window and no `layer_types`, that is all."""
    num_layers = config.num_hidden_layers
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * num_layers
    if unknown := set(types) - {"sliding_attention", "full_attention"}:
        raise StartError(f"layers of the type {min(unknown)!r} are not supported")
    if not getattr(config, "sliding_window", None):
        return []
    return [index for index in range(num_layers) if types[index] == "sliding_attention"]


def with_windows(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """Returns the spec with the config's sliding window in the layers that have it."""
    layers = sliding_layers(config)
    return spec.with_attention(layers, window=config.sliding_window) if layers else spec


def mistral(config: Config) -> DecoderSpec:
    return with_windows(llama(config), config)


def qwen2(config: Config) -> DecoderSpec:
    return mistral(config).with_attention(qkv_bias=True, output_bias=False).with_mlp(bias=False)


def qwen3(config: Config) -> DecoderSpec:
    return mistral(config).with_attention(qk_norm="head_rms").with_mlp(bias=False)


def phi3(config: Config) -> DecoderSpec:
    return mistral(config).with_attention(has_fused_qkv=True).with_mlp(has_fused_gate_up=True)


def granite(config: Config) -> DecoderSpec:
    scales = Scales(
        input=config.embedding_multiplier,
        residual=config.residual_multiplier,
        logits=1 / config.logits_scaling,
    )
    return replace(llama(config), scales=scales).with_attention(scale=config.attention_multiplier)


def ministral3(config: Config) -> DecoderSpec:
    spec = keeping_lm_head(mistral(config), config)
    parameters = config.rope_parameters
    if not (growth := parameters.get("llama_4_scaling_beta")):
        return spec
    original = parameters["original_max_position_embeddings"]
    rope = replace(spec.ropes[0], query_growth=growth, original_max_positions=original)
    return spec.with_attention(rope=rope)


def muse_glimmer(config: Config) -> DecoderSpec:
    scales = Scales(logits=config.output_multiplier, logit_softcap=config.final_logit_softcapping)
    spec = replace(
        mistral(config),
        norm="rms + 1",
        post_norm_eps=config.post_norm_eps,
        norms_embeddings=True,
        scales=scales,
    )
    scale = config.qk_scale_factor * config.head_dim**-0.5
    spec = spec.with_attention(qk_norm="weightless", scale=scale, output_gate="separate")
    without_rope = [index for index, theta in enumerate(config.layer_rope_theta) if not theta]
    return spec.with_layers(norm_placement="sandwich").with_attention(without_rope, rope=None)


def stablelm(config: Config) -> DecoderSpec:
    spec = replace(llama(config), norm="layer", norm_eps=config.layer_norm_eps)
    if config.use_parallel_residual:
        spec = spec.with_layers(norm_placement="parallel")
    qk_norm = "head_layer" if config.qk_layernorm else "none"
    return spec.with_attention(qkv_bias=config.use_qkv_bias, qk_norm=qk_norm)


def olmo2(config: Config) -> DecoderSpec:
    spec = keeping_lm_head(llama(config), config).with_layers(norm_placement="post")
    return spec.with_attention(qk_norm="full_rms").with_mlp(bias=False)


def smollm3(config: Config) -> DecoderSpec:
    # Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
    layers = range(config.num_hidden_layers)
    without_rope = [index for index in layers if not config.no_rope_layers[index]]
    return keeping_lm_head(mistral(config), config).with_attention(without_rope, rope=None)


def keeping_lm_head(spec: DecoderSpec, config: Config) -> DecoderSpec:
    has_head = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return replace(spec, always_loads_lm_head=has_head)


def read_activation(config: Config) -> Literal["silu", "gelu"]:
    name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
    if name in ("silu", "swish"):
        return "silu"
    if name in ("gelu_pytorch_tanh", "gelu_new"):
        return "gelu"
    raise StartError(f"the activation {name!r} is not supported: SiLU and GELU's tanh form are")
