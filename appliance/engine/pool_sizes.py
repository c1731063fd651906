"""Turns the flags about capacity into sizes that fit: of adapters, KV pages and host pages."""

import logging
from typing import NamedTuple

import torch

from appliance.config.engine import AdapterConfig, EngineConfig
from appliance.config.errors import StartError
from appliance.config.kv_sharing import OffloadConfig
from appliance.config.layout import adaptable_modules, packed_size
from appliance.config.model import EMBEDDING, HEAD, ModelSpec
from appliance.protocol.plan import PAGE_SIZE, pages_for

log = logging.getLogger(__name__)
_DEFAULT_ADAPTER_SLOTS = 128
_ADAPTER_SHARE_DIVISOR = 10  # By default, adapters take at most a tenth of the budget.
_HOST_SHARE = 0.5  # Of free host memory, for a host tier whose size was not given.
# The host tier has copies of the device's pages, so one of the same size would add nothing.
_MIN_AUTOMATIC_RATIO = 1.25


class AdapterCapacity(NamedTuple):
    """The room for LoRA adapters on the device."""

    slots: int
    space: int  # Elements of the arena.


def adapter_capacity(wanted: AdapterConfig, spec: ModelSpec, affordable: int) -> AdapterCapacity:
    """`affordable` is the number of elements that KV and adapters can have together."""
    modules = adaptable_modules(spec)
    if not modules or wanted.slots == 0:
        return AdapterCapacity(slots=0, space=0)
    largest = sum(packed_size(wanted.max_rank, *shape) for shape in modules.values())
    in_layers = (shape for name, shape in modules.items() if name not in (EMBEDDING, HEAD))
    usual = sum(packed_size(wanted.usual_rank, *shape) for shape in in_layers)
    if wanted.slots is None:
        space = max(_DEFAULT_ADAPTER_SLOTS * usual, largest)
        space = min(space, affordable // _ADAPTER_SHARE_DIVISOR)
        return AdapterCapacity(slots=_DEFAULT_ADAPTER_SLOTS, space=space)
    space = max(wanted.slots * usual, largest)
    if space >= affordable:
        raise StartError(
            f"too little memory for {wanted.slots} adapters: "
            "lower --max-loras-per-batch or --max-lora-rank"
        )
    return AdapterCapacity(slots=wanted.slots, space=space)


def num_full_pages(
    config: EngineConfig, device: torch.device, num_slots: int, affordable: int
) -> int:
    """The size of the full-attention pool, of at most `affordable` pages."""
    if affordable < 1:
        raise StartError("too little memory for one KV page: raise --mem-fraction-static")
    if config.max_total_tokens is not None:
        wanted = config.max_total_tokens // PAGE_SIZE
        if wanted > affordable:
            log.warning(f"--max-total-tokens is cut to the {affordable * PAGE_SIZE:,} that fit")
        return min(wanted, affordable)
    if device.type == "cuda":  # What requests cannot fill still serves as cache.
        return affordable
    return min(affordable, num_slots * pages_for(config.model.context_length))


def num_host_pages(
    config: OffloadConfig, device_pages: int, page_bytes: int, free_bytes: int
) -> int:
    """The size of the host tier, or 0. `free_bytes` is this rank's share of the host's memory."""
    wanted = int(device_pages * (config.ratio or 1))
    affordable = int(free_bytes * _HOST_SHARE) // page_bytes
    if config.is_automatic:
        return min(wanted, affordable) if affordable >= device_pages * _MIN_AUTOMATIC_RATIO else 0
    if config.host_bytes > free_bytes:
        raise StartError(
            f"--hicache-size is {config.host_bytes / 1e9:g} GB, but each rank has "
            f"{free_bytes / 1e9:.1f} GB of host memory: lower it"
        )
    if config.host_bytes:
        return max(config.host_bytes // page_bytes, 1)
    if wanted > affordable and config.ratio:
        log.warning(f"--hicache-ratio is cut to the {affordable * PAGE_SIZE:,} tokens that fit")
    return max(min(wanted, affordable), 1)
