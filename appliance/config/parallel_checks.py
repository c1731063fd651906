"""Checks that a model can be sharded as the parallel sizes ask, before any weight is loaded."""

from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec, ExpertsSpec, QuantSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.settings import Settings


def check_model(spec: DecoderSpec, parallel: ParallelConfig, settings: Settings) -> None:
    """Raises `StartError` if the model does not suit the parallel sizes or the settings."""
    if not spec.experts and (parallel.ep_size > 1 or settings.counts_expert_load):
        raise StartError("this model has no experts")
    if spec.encoder and settings.offloads_kv:
        raise StartError("an encoder has no KV cache to offload or transfer")
    if parallel.world_size > 1 and (spec.encoder or spec.uses_transformers_backend):
        raise StartError(
            "encoders, and models on the Transformers backend, take one rank: use --dp-size"
        )
    if parallel.pp_size > spec.layers:
        raise StartError(f"--pp-size {parallel.pp_size} is more than the {spec.layers} layers")
    _check_heads(spec, parallel.heads.size)
    if spec.experts:
        _check_experts(spec.experts, parallel)
    _check_row_parallel_widths(spec, parallel)
    if spec.quantization and spec.quantization.is_reordered and parallel.tp_size > 1:
        raise StartError("GPTQ with desc_act cannot be sharded: use --pp-size")


def _check_heads(spec: DecoderSpec, num_shards: int) -> None:
    heads = spec.attention.heads
    kv_heads = spec.attention.kv_heads
    if heads % num_shards:
        raise StartError(f"{num_shards} ranks do not divide the {heads} heads")
    if kv_heads % num_shards and num_shards % kv_heads:
        raise StartError(f"{num_shards} ranks neither divide nor repeat the {kv_heads} KV heads")


def _check_experts(experts: ExpertsSpec, parallel: ParallelConfig) -> None:
    num_physical = experts.count + parallel.redundant
    if num_physical % parallel.ep_size:
        raise StartError(f"--ep-size {parallel.ep_size} does not divide the {num_physical} experts")
    if num_physical > experts.count * parallel.ep_size:
        raise StartError(
            "--ep-num-redundant-experts is more than a copy of each expert on each rank"
        )


def _check_row_parallel_widths(spec: DecoderSpec, parallel: ParallelConfig) -> None:
    """Checks the linear layers whose input is sharded, as no shard may split a scale's group."""
    attention = spec.attention
    experts = spec.experts
    expert_group_size = _group_size(spec.quantization)
    is_mxfp4 = spec.quantization and spec.quantization.method == "mxfp4"
    group_size = 1 if is_mxfp4 else expert_group_size  # MXFP4 covers only the routed experts.

    value_dim = attention.latent.value_dim if attention.latent else attention.head_dim
    _check_width(attention.heads * value_dim, parallel.heads.size, group_size)
    if not experts or experts.dense_layers:
        _check_width(spec.mlp.width, parallel.tp_size, group_size)
    if experts:
        _check_width(experts.shared_width, parallel.tp_size, group_size)
        _check_width(experts.width, parallel.expert_width.size, expert_group_size)


def _group_size(quantization: QuantSpec | None) -> int:
    """The number of inputs that must stay together: a scale's group, or else a packed byte."""
    if not quantization:
        return 1
    return quantization.group or 8 // quantization.bits


def _check_width(width: int, num_shards: int, group_size: int) -> None:
    if num_shards > 1 and width % (num_shards * group_size):
        into_groups = f" into groups of {group_size}" if group_size > 1 else ""
        raise StartError(
            f"{num_shards} ranks do not divide a width of {width:,}{into_groups}: "
            "choose another --tp-size, or use --ep-size or --pp-size"
        )
