"""What one rank's model takes of its device, before any size is chosen."""

from dataclasses import dataclass

import torch

from appliance.config.cache_groups import CacheGroupSpec, attention_groups, state_group
from appliance.config.engine import EngineConfig
from appliance.config.layout import local_spec
from appliance.config.model import DecoderSpec, ModelSpec
from appliance.models.builder import count_weight_bytes
from appliance.protocol.plan import FULL_ATTENTION, PAGE_SIZE
from appliance.runner.memory import GIB

_COLLECTIVE_BYTES = 2 * GIB  # For NCCL's buffers.
_TOWER_BYTES = 3 * GIB  # For its largest input, and the cache of its outputs.
_QWEN3_TOWER_BYTES = 4 * GIB  # It interpolates positions in float32, for up to 65,536 patches.


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """One rank's fixed costs, and the cost of a page, in bytes."""

    specs: list[ModelSpec]  # This rank's part of the model, and then any draft model.
    weight_bytes: int
    reserved_bytes: int  # For a media tower's work, and for collectives.
    groups: list[CacheGroupSpec]  # An encoder has none.
    page_bytes: list[int]  # By cache group.


def measure_footprint(
    config: EngineConfig, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype
) -> Footprint:
    """Allocates nothing."""
    parallel = config.parallel
    decoder = config.model.decoder
    specs: list[ModelSpec] = [config.model.spec]
    groups: list[CacheGroupSpec] = []
    page_bytes: list[int] = []
    if decoder:
        local = local_spec(decoder, parallel)
        specs = [local]
        groups += attention_groups(local, config.swa_full_tokens_ratio)
        max_drafts = config.speculation.length if config.speculation else 0
        if recurrent := state_group(local, max_drafts, config.state_limits):
            groups.append(recurrent)
        stage_layers = parallel.stage_layers(local.num_layers)
        page_bytes = [group.page_bytes(stage_layers, kv_dtype.itemsize) for group in groups]
        full_attention = attention_groups(local)[FULL_ATTENTION]
        page_bytes[FULL_ATTENTION] += full_attention.index_page_bytes(stage_layers, dtype.itemsize)
        if parallel.rank == 0:
            draft = config.speculation.model if config.speculation else None
            specs += [draft.spec] if draft else []
            # Rank 0 keeps these for the pages of all DP-attention ranks.
            extra_bytes = _extra_page_bytes(config, decoder, dtype)
            page_bytes[FULL_ATTENTION] += extra_bytes * parallel.attn_dp_size

    reserved_bytes = 0
    if device.type == "cuda":
        if media := config.model.media:
            reserved_bytes += _QWEN3_TOWER_BYTES if media.kind == "qwen3_vl" else _TOWER_BYTES
        reserved_bytes += _COLLECTIVE_BYTES if parallel.world_size > 1 else 0
    return Footprint(
        specs=specs,
        weight_bytes=count_weight_bytes(config, dtype, on_gpu=device.type == "cuda"),
        reserved_bytes=reserved_bytes,
        groups=groups,
        page_bytes=page_bytes,
    )


def _extra_page_bytes(config: EngineConfig, decoder: DecoderSpec, dtype: torch.dtype) -> int:
    """What goes with each full-attention page: a draft model's KV, and the routed experts."""
    num_bytes = 0
    if config.speculation and config.speculation.model:
        draft = config.speculation.model.spec
        layers = range(draft.num_layers)
        for group in attention_groups(draft):
            num_bytes += group.page_bytes(layers, dtype.itemsize)
            num_bytes += group.index_page_bytes(layers, dtype.itemsize)
    if config.records_routed_experts and decoder.moe:
        num_bytes += PAGE_SIZE * decoder.num_layers * decoder.moe.top_k * torch.int16.itemsize
    return num_bytes
