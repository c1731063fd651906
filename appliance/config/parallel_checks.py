"""Checks that a model can be sharded as the parallel sizes ask, before any weight is loaded."""

from appliance.config.errors import StartError
from appliance.config.layout import all_gemms
from appliance.config.linear import LinearModule
from appliance.config.model import (
    AttentionSpec,
    DecoderSpec,
    EncoderSpec,
    ModelSpec,
    MoESpec,
)
from appliance.config.parallel import ParallelConfig
from appliance.config.quantization import WeightFormat
from appliance.config.recurrent import Mamba2Spec, RecurrentSpec
from appliance.config.settings import Settings
from appliance.config.sharding import rank_in


def check_model(spec: ModelSpec, parallel: ParallelConfig, settings: Settings) -> None:
    """Raises `StartError` if the model does not suit the parallel sizes or the settings."""
    moe = None if isinstance(spec, EncoderSpec) else spec.moe
    if not moe and (parallel.ep_size > 1 or settings.counts_expert_load):
        raise StartError("this model has no experts")
    if isinstance(spec, EncoderSpec) and settings.offloads_kv:
        raise StartError("an encoder has no KV cache to offload or transfer")
    if isinstance(spec, DecoderSpec) and spec.recurrent:
        _check_hybrid(parallel, settings)
    if isinstance(spec, DecoderSpec) and not spec.uses_transformers_backend:
        _check_sharding(spec, parallel)
    elif parallel.world_size > 1:
        raise StartError(
            "encoders, and models on the Transformers backend, take one rank: use --dp-size"
        )


def _check_hybrid(parallel: ParallelConfig, settings: Settings) -> None:
    unsupported = {
        "DP attention": parallel.attn_dp_size > 1,
        "--disaggregation-mode": settings.disaggregation_mode in ("prefill", "decode"),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise StartError(f"{feature} does not work with recurrent layers: leave it out")


def _check_sharding(spec: DecoderSpec, parallel: ParallelConfig) -> None:
    if parallel.pp_size > spec.num_layers:
        raise StartError(f"--pp-size {parallel.pp_size} is more than the {spec.num_layers} layers")
    shares_kv = any(each.kv_source is not None for each in spec.attentions.values())
    if parallel.pp_size > 1 and (shares_kv or spec.per_layer_embeddings):
        raise StartError(
            "--pp-size does not work with per-layer embeddings, or with KV that layers share: "
            "use --tp-size"
        )
    for attention in spec.attention_groups:
        _check_heads(attention, parallel.attn_tp.size)
    if spec.recurrent:
        _check_recurrent(spec.recurrent, parallel.attn_tp.size)
    if spec.moe:
        _check_experts(spec.moe, parallel)
    for module, *_ in all_gemms(spec):
        format_ = spec.quantization.format_of(module.name) if spec.quantization else None
        _check_row_parallel(module, format_, parallel)


def _check_heads(attention: AttentionSpec, num_shards: int) -> None:
    heads = attention.num_heads
    kv_heads = attention.num_kv_heads
    if heads % num_shards:
        raise StartError(f"{num_shards} ranks do not divide the {heads} heads")
    if kv_heads % num_shards and num_shards % kv_heads:
        raise StartError(f"{num_shards} ranks neither divide nor repeat the {kv_heads} KV heads")


def _check_recurrent(spec: RecurrentSpec, num_shards: int) -> None:
    if not spec.scan:
        return
    heads = spec.scan.num_heads
    key_heads = spec.scan.num_key_heads
    if heads % num_shards:
        raise StartError(f"{num_shards} ranks do not divide the {heads} recurrent heads")
    may_repeat = isinstance(spec, Mamba2Spec) and num_shards % key_heads == 0
    if key_heads % num_shards and not may_repeat:
        raise StartError(f"{num_shards} ranks do not divide the {key_heads} recurrent key heads")


def _check_experts(experts: MoESpec, parallel: ParallelConfig) -> None:
    num_physical = experts.num_experts + parallel.num_redundant_experts
    if num_physical % parallel.ep_size:
        raise StartError(f"--ep-size {parallel.ep_size} does not divide the {num_physical} experts")
    if num_physical > experts.num_experts * parallel.ep_size:
        raise StartError(
            "--ep-num-redundant-experts is more than a copy of each expert on each rank"
        )


def _check_row_parallel(
    module: LinearModule, format_: WeightFormat | None, parallel: ParallelConfig
) -> None:
    """Checks a linear module whose input is sharded, as no shard may split a scale's group."""
    if not module.input_sharding:
        return
    num_shards = rank_in(module.input_sharding.group, parallel).size
    if format_ and format_.desc_act and num_shards > 1:
        raise StartError(
            f"{module.name} has act-order (desc_act, or actorder 'group'), and cannot be sharded: "
            "use --pp-size"
        )
    _check_width(module.input_size, num_shards, _group_size(format_))


def _group_size(format_: WeightFormat | None) -> int:
    """The number of inputs that must stay together: a scale's group, or else a packed byte."""
    if not format_:
        return 1
    return format_.group_size or 8 // format_.bits


def _check_width(width: int, num_shards: int, group_size: int) -> None:
    if num_shards > 1 and width % (num_shards * group_size):
        into_groups = f" into groups of {group_size}" if group_size > 1 else ""
        raise StartError(
            f"{num_shards} ranks do not divide a width of {width:,}{into_groups}: "
            "choose another --tp-size, or use --ep-size or --pp-size"
        )
