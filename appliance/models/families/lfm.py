"""Liquid's LFM2, LFM2-MoE and LFM3, most of whose layers are short convolutions."""

from msgspec.structs import replace

from appliance.config.model import DecoderSpec, MoESpec
from appliance.config.recurrent import ShortConvSpec
from appliance.models.families.dense import llama
from appliance.models.families.family import Config
from appliance.models.families.hybrid import layers_of_type, with_recurrent
from appliance.models.families.moe import require, with_moe
from appliance.models.families.rope import read_rope
from appliance.protocol.plan import cdiv

_RENAMES = (
    (".feed_forward.w1.", ".mlp.gate_proj."),
    (".feed_forward.w3.", ".mlp.up_proj."),
    (".feed_forward.w2.", ".mlp.down_proj."),
    (".feed_forward.expert_bias.", ".mlp.gate.e_score_correction_bias."),
    (".feed_forward.", ".mlp."),
    (".operator_norm.", ".input_layernorm."),
    ("model.embedding_norm.", "model.norm."),
)
_PRE_NORM_RENAMES = ((".ffn_norm.", ".post_attention_layernorm."),)
_SANDWICH_RENAMES = (
    (".post_operator_norm.", ".post_attention_layernorm."),
    (".ffn_norm.", ".pre_feedforward_layernorm."),
    (".post_ffn_norm.", ".post_feedforward_layernorm."),
)
_LFM2_RENAMES = (
    (".self_attn.out_proj.", ".self_attn.o_proj."),
    (".q_layernorm.", ".q_norm."),
    (".k_layernorm.", ".k_norm."),
    *_PRE_NORM_RENAMES,
    *_RENAMES,
)


def lfm2(config: Config) -> DecoderSpec:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size = cdiv(size, config.block_multiple_of) * config.block_multiple_of
    return replace(_lfm(config, size), renames=_LFM2_RENAMES)


def lfm2_moe(config: Config) -> DecoderSpec:
    require(config, use_expert_bias=(True,))
    moe = MoESpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        routed_scale=config.routed_scaling_factor,
        has_correction_bias=True,
    )
    spec = replace(_lfm(config), renames=_LFM2_RENAMES)
    return with_moe(spec, moe, range(config.num_dense_layers))


def lfm3(config: Config) -> DecoderSpec:
    spec = _lfm(config, attention_types=("full_attention", "sliding_attention"))
    if config.use_attention_gate:
        spec = spec.with_attention(output_gate="head")
    if sliding := layers_of_type(config, "sliding_attention", config.layer_types):
        parameters = config.rope_parameters["sliding_attention"]
        rope = read_rope(parameters, config.head_dim, spec.max_positions)
        spec = spec.with_attention(sliding, window=config.sliding_window, rope=rope)
    # Published checkpoints have this name, and `transformers` has ours.
    renames = ((".self_attn.gate_proj.weight.", ".self_attn.g_proj.weight."), *_RENAMES)
    if not config.use_sandwich_norm:
        return replace(spec, renames=(*_PRE_NORM_RENAMES, *renames))
    spec = spec.with_layers(norm_placement="sandwich")
    return replace(spec, renames=(*_SANDWICH_RENAMES, *renames))


def _lfm(
    config: Config,
    intermediate_size: int | None = None,
    attention_types: tuple[str, ...] = ("full_attention",),
) -> DecoderSpec:
    spec = replace(llama(config, intermediate_size), norm_eps=config.norm_eps)
    conv = ShortConvSpec(
        conv_channels=config.hidden_size, conv_width=config.conv_L_cache, bias=config.conv_bias
    )
    layers = layers_of_type(config, "conv", attention_types)
    return with_recurrent(spec.with_attention(qk_norm="head_rms"), conv, layers)
