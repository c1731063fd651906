"""Checks that a model can be sharded as the parallel sizes ask, before any weight is loaded."""

from appliance.config.errors import StartError
from appliance.config.model import (
    AttentionSpec,
    DecoderSpec,
    EncoderSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoESpec,
    QuantSpec,
)
from appliance.config.parallel import ParallelConfig
from appliance.config.settings import Settings


def check_model(spec: ModelSpec, parallel: ParallelConfig, settings: Settings) -> None:
    """Raises `StartError` if the model does not suit the parallel sizes or the settings."""
    moe = None if isinstance(spec, EncoderSpec) else spec.moe
    if not moe and (parallel.ep_size > 1 or settings.counts_expert_load):
        raise StartError("this model has no experts")
    if isinstance(spec, EncoderSpec) and settings.offloads_kv:
        raise StartError("an encoder has no KV cache to offload or transfer")
    if isinstance(spec, DecoderSpec) and not spec.uses_transformers_backend:
        _check_sharding(spec, parallel)
    elif parallel.world_size > 1:
        raise StartError(
            "encoders, and models on the Transformers backend, take one rank: use --dp-size"
        )


def _check_sharding(spec: DecoderSpec, parallel: ParallelConfig) -> None:
    if parallel.pp_size > spec.num_layers:
        raise StartError(f"--pp-size {parallel.pp_size} is more than the {spec.num_layers} layers")
    for attention in spec.attention_groups:
        _check_heads(attention, parallel.attn_tp.size)
    if spec.moe:
        _check_experts(spec.moe, parallel)
    for layer in spec.layers:
        _check_row_parallel_widths(layer, spec.quantization, parallel)
    if spec.quantization and spec.quantization.desc_act and parallel.tp_size > 1:
        raise StartError("GPTQ with desc_act cannot be sharded: use --pp-size")


def _check_heads(attention: AttentionSpec, num_shards: int) -> None:
    heads = attention.num_heads
    kv_heads = attention.num_kv_heads
    if heads % num_shards:
        raise StartError(f"{num_shards} ranks do not divide the {heads} heads")
    if kv_heads % num_shards and num_shards % kv_heads:
        raise StartError(f"{num_shards} ranks neither divide nor repeat the {kv_heads} KV heads")


def _check_experts(experts: MoESpec, parallel: ParallelConfig) -> None:
    num_physical = experts.num_experts + parallel.num_redundant_experts
    if num_physical % parallel.ep_size:
        raise StartError(f"--ep-size {parallel.ep_size} does not divide the {num_physical} experts")
    if num_physical > experts.num_experts * parallel.ep_size:
        raise StartError(
            "--ep-num-redundant-experts is more than a copy of each expert on each rank"
        )


def _check_row_parallel_widths(
    layer: LayerSpec, quantization: QuantSpec | None, parallel: ParallelConfig
) -> None:
    """Checks the linear layers whose input is sharded, as no shard may split a scale's group."""
    attention = layer.mixer
    expert_group_size = _group_size(quantization)
    is_mxfp4 = quantization and quantization.method == "mxfp4"
    group_size = 1 if is_mxfp4 else expert_group_size  # MXFP4 covers only the routed experts.

    value_dim = attention.mla.v_head_dim if attention.mla else attention.head_dim
    _check_width(attention.num_heads * value_dim, parallel.attn_tp.size, group_size)
    dense = layer.mlp if isinstance(layer.mlp, MlpSpec) else layer.mlp.shared_expert
    if dense:
        _check_width(dense.intermediate_size, parallel.tp_size, group_size)
    if isinstance(layer.mlp, MoESpec):
        _check_width(layer.mlp.intermediate_size, parallel.moe_tp.size, expert_group_size)


def _group_size(quantization: QuantSpec | None) -> int:
    """The number of inputs that must stay together: a scale's group, or else a packed byte."""
    if not quantization:
        return 1
    return quantization.group_size or 8 // quantization.bits


def _check_width(width: int, num_shards: int, group_size: int) -> None:
    if num_shards > 1 and width % (num_shards * group_size):
        into_groups = f" into groups of {group_size}" if group_size > 1 else ""
        raise StartError(
            f"{num_shards} ranks do not divide a width of {width:,}{into_groups}: "
            "choose another --tp-size, or use --ep-size or --pp-size"
        )
