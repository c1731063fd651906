"""Nemotron-H and Granite 4.0-H, most of whose layers are Mamba2."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.layout import ATTENTION, LAYERS, MLP
from appliance.config.model import Activation, DecoderSpec, LayerSpec, MlpSpec, MoESpec
from appliance.config.recurrent import Mamba2Spec, ScanShape
from appliance.models.families.dense import attention_heads, granite
from appliance.models.families.family import Config
from appliance.models.families.hybrid import layers_of_type, with_recurrent
from appliance.models.families.moe import deepseek_experts, local_experts, require, with_moe

_NEMOTRON_RENAMES = (("model.embeddings.", "model.embed_tokens."), ("model.norm_f.", "model.norm."))
# The parts of Nemotron's MTP head, and their names in the layer after the last.
_MTP_PARTS = (
    ("mtp.layers.0.mixer.", f"{ATTENTION}."),
    ("mtp.layers.0.norm.", "input_layernorm."),
    ("mtp.layers.1.mixer.", f"{MLP}."),
    ("mtp.layers.1.norm.", "post_attention_layernorm."),
    ("mtp.layers.1.final_layernorm.", "shared_head.norm."),
    ("mtp.layers.0.", ""),
)


def granite_hybrid(config: Config) -> DecoderSpec:
    require(config, hidden_act=("silu",))
    shared_size = config.shared_intermediate_size
    spec = granite(config).with_mlp(has_fused_gate_up=True)
    if config.position_embedding_type != "rope":
        spec = spec.with_attention(rope=None)
    if config.num_local_experts:
        spec = with_moe(spec, local_experts(config), shared_size=shared_size)
        shared = f".{MLP}.shared_experts"
    else:
        spec = spec.with_mlp(intermediate_size=shared_size)
        shared = f".{MLP}"
    renames = (
        (".shared_mlp.input_linear.", f"{shared}.gate_up_proj."),
        (".shared_mlp.output_linear.", f"{shared}.down_proj."),
    )
    scan = ScanShape(
        num_heads=config.mamba_n_heads,
        num_key_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
    )
    mixer = Mamba2Spec(
        scan=scan,
        conv_width=config.mamba_d_conv,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
    )
    layers = layers_of_type(config, "linear_attention", ["full_attention"])
    return with_recurrent(replace(spec, renames=renames), _with_limits(mixer, config), layers)


def nemotron_h(config: Config) -> DecoderSpec:
    require(config, mlp_hidden_act=("relu2",), mamba_hidden_act=("silu",), mlp_bias=(False,))
    attention = attention_heads(config)
    mlp = MlpSpec(config.intermediate_size, activation=Activation("relu2"))
    moe = replace(
        deepseek_experts(config),
        activation=mlp.activation,
        has_correction_bias=True,
        shared_expert=replace(mlp, intermediate_size=config.moe_shared_expert_intermediate_size),
        latent_size=config.moe_latent_size or 0,
    )
    mlps: dict[str, MlpSpec | MoESpec] = {"mlp": mlp, "moe": moe}
    layers = tuple(
        LayerSpec(
            mixer=None if kind in mlps else attention, mlp=mlps.get(kind), norm_placement="single"
        )
        for kind in config.layer_types
    )
    spec = DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=layers,
        max_positions=config.max_position_embeddings,
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        ignored_prefixes=("mtp.",),
    )
    recurrent_layers = layers_of_type(config, "linear_attention", ["full_attention", *mlps])
    spec = with_recurrent(spec, _nemotron_mixer(config), recurrent_layers)
    spec = replace(spec, renames=(*_NEMOTRON_RENAMES, *_sublayer_renames(spec)))
    # A head of other layers is left out, and the model then has none to draft with.
    first, *others = config.mtp_layers_block_type or [None]
    if not (
        config.num_nextn_predict_layers
        and first == "full_attention"
        and others in (["moe"], ["mlp"])
    ):
        return spec
    head = f"{LAYERS}.{spec.num_layers}."
    return replace(
        spec,
        num_mtp_layers=1,
        mtp_layer=LayerSpec(mixer=attention, mlp=mlps[others[0]]),
        renames=(*((theirs, head + ours) for theirs, ours in _MTP_PARTS), *spec.renames),
    )


def _nemotron_mixer(config: Config) -> Mamba2Spec:
    scan = ScanShape(
        num_heads=config.mamba_num_heads,
        num_key_heads=config.n_groups,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
    )
    mixer = Mamba2Spec(
        scan=scan,
        conv_width=config.conv_kernel,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
    )
    return _with_limits(mixer, config)


def _with_limits(mixer: Mamba2Spec, config: Config) -> Mamba2Spec:
    low, high = config.time_step_limit or (0.0, math.inf)
    if not 0 <= low < high:
        raise StartError("time_step_limit must be a range of 0 or more: check config.json")
    return replace(mixer, min_time_step=low, max_time_step=None if math.isinf(high) else high)


def _sublayer_renames(spec: DecoderSpec) -> Iterator[tuple[str, str]]:
    """Nemotron calls each layer's one sublayer a mixer, whatever it is."""
    for index, layer in enumerate(spec.layers):
        name = ATTENTION if layer.attention else MLP
        if layer.recurrent:
            name = layer.recurrent.module_name
        yield f"{LAYERS}.{index}.mixer.", f"{LAYERS}.{index}.{name}."
