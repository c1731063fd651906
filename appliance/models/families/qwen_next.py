"""Qwen3-Next, and Qwen3.5 and its later releases, most of whose layers are gated delta nets."""

from msgspec.structs import replace

from appliance.config.layout import LAYERS
from appliance.config.model import DecoderSpec, MoESpec
from appliance.config.recurrent import GatedDeltaSpec, ScanShape
from appliance.models.families.dense import llama
from appliance.models.families.family import Config
from appliance.models.families.hybrid import layers_of_type, with_recurrent
from appliance.models.families.moe import qwen_dense_layers, qwen_experts, require, with_moe

# The parts of the MTP head, and their names in the layer after the last.
_MTP_PARTS = (
    ("mtp.layers.0.", ""),
    ("mtp.fc.", "eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "enorm."),
    ("mtp.pre_fc_norm_hidden.", "hnorm."),
    ("mtp.norm.", "shared_head.norm."),
)


def qwen3_5(config: Config) -> DecoderSpec:
    """Describes the text model. For text alone, its M-RoPE is plain RoPE."""
    return _hybrid(llama(config), config, has_fused_inputs=False)


def qwen3_5_moe(config: Config) -> DecoderSpec:
    moe = MoESpec(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    spec = with_experts(llama(config, config.moe_intermediate_size), config, moe, dense_layers=[])
    return _hybrid(spec, config, has_fused_inputs=False)


def qwen3_next(config: Config) -> DecoderSpec:
    spec = llama(config)
    if config.num_experts:
        spec = with_experts(spec, config, qwen_experts(config), qwen_dense_layers(config))
    return _hybrid(spec, config, has_fused_inputs=True)


def with_experts(
    spec: DecoderSpec, config: Config, moe: MoESpec, dense_layers: list[int]
) -> DecoderSpec:
    moe = replace(moe, shared_expert_name="shared_expert", has_shared_gate=True)
    return with_moe(spec, moe, dense_layers, shared_size=config.shared_expert_intermediate_size)


def _hybrid(spec: DecoderSpec, config: Config, *, has_fused_inputs: bool) -> DecoderSpec:
    spec = with_delta_nets(spec, config, "full_attention", has_fused_inputs=has_fused_inputs)
    # Qwen3-Next has a head, and its config does not say so.
    return with_mtp(spec, _MTP_PARTS) if getattr(config, "mtp_num_hidden_layers", 1) else spec


def with_mtp(spec: DecoderSpec, parts: tuple[tuple[str, str], ...]) -> DecoderSpec:
    """Adds an MTP head, which has attention and the last layer's MLP. `parts` are its renames."""
    layer = replace(spec.layers[-1], mixer=spec.attentions[max(spec.attentions)], ngrams=None)
    renames = tuple((theirs, f"{LAYERS}.{spec.num_layers}.{ours}") for theirs, ours in parts)
    return replace(spec, num_mtp_layers=1, mtp_layer=layer, renames=renames)


def with_delta_nets(
    spec: DecoderSpec, config: Config, attention_type: str, **options: bool
) -> DecoderSpec:
    """Adds the gates of attention and the recurrent layers. `options` are `GatedDeltaSpec`'s."""
    require(config, hidden_act=("silu", "swish"))
    spec = spec.with_attention(qk_norm="head_rms", output_gate="element")
    spec = replace(spec, norm="rms + 1", ignored_prefixes=("visual.", "mtp."))
    scan = ScanShape(
        num_heads=config.linear_num_value_heads,
        num_key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    mixer = GatedDeltaSpec(scan=scan, conv_width=config.linear_conv_kernel_dim, **options)
    return with_recurrent(spec, mixer, layers_of_type(config, "linear_attention", [attention_type]))
