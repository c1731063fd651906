"""What a model needs of a device that it shares: estimated before its start, and known after."""

import sys

import torch

from appliance.config.cache_groups import RecurrentStateSpec
from appliance.config.engine import EngineConfig
from appliance.engine.device import choose_dtype, choose_kv_dtype
from appliance.engine.footprint import measure_footprint
from appliance.engine.memory_plan import MemoryPlan
from appliance.engine.pool_scaling import MIN_SNAPSHOTS, PoolScaling
from appliance.engine.step_size import StepMemory, smallest_step, step_size
from appliance.protocol.memory import MemoryNeeds
from appliance.protocol.plan import FULL_ATTENTION, pages_for
from appliance.runner import memory

_POOLS_PER_KV_BYTE = 1.125  # The adapters take a tenth of what the pools and they have.
_HYBRID_POOLS_PER_KV_BYTE = 2.25  # Recurrent states take about as much as the KV.
_ESTIMATED_BUFFER_BYTES = 512 << 20  # Of those that stay on a GPU during sleep.


def estimate_needs(config: EngineConfig, device: torch.device) -> MemoryNeeds:
    """Reads no weight, and allocates nothing. An engine that is given `least` can start."""
    dtype = choose_dtype(config, device)
    footprint = measure_footprint(config, device, dtype, choose_kv_dtype(config, device, dtype))
    context = config.model.context_length
    step_memory = StepMemory(specs=footprint.specs, dtype=dtype, device=device, max_length=context)
    fixed = footprint.weight_bytes + footprint.reserved_bytes + memory.context_bytes(device)
    # An encoder has no pools from which a larger step could be paid, and its steps are small.
    step = smallest_step(config, device) if footprint.groups else step_size(config, device)
    fixed += step_memory.bytes_for(step)

    def pool_bytes(num_tokens: int) -> int:
        num_pages = pages_for(min(num_tokens, config.max_total_tokens or num_tokens))
        sizes = zip(footprint.groups, footprint.page_bytes, strict=True)
        states = [size for group, size in sizes if isinstance(group, RecurrentStateSpec)]
        kv_bytes = num_pages * (sum(footprint.page_bytes) - sum(states))
        if not states:
            return int(kv_bytes * _POOLS_PER_KV_BYTE)
        num_states = (config.slots or 1) + MIN_SNAPSHOTS
        return int(max(kv_bytes, num_states * states[0]) * _HYBRID_POOLS_PER_KV_BYTE)

    max_pools = pool_bytes(step_size(config, device).slots * context)
    if device.type == "cuda" and footprint.groups and not config.max_total_tokens:
        max_pools = sys.maxsize
    min_pools = pool_bytes(min(config.min_request_tokens, context))
    if device.type == "cpu":
        max_pools = max(min(max_pools, memory.default_cpu_pool_bytes()), min_pools)
    return MemoryNeeds(
        weights=footprint.weight_bytes,
        fixed=fixed,
        asleep=memory.context_bytes(device) + _ESTIMATED_BUFFER_BYTES * (device.type == "cuda"),
        min_pools=min_pools,
        context_pools=min(pool_bytes(context), max_pools),
        max_pools=max_pools,
    )


def planned_needs(
    config: EngineConfig, plan: MemoryPlan, scaling: PoolScaling, buffer_bytes: int
) -> MemoryNeeds:
    """`buffer_bytes` are those that the engine keeps on its device while it sleeps."""
    pool_bytes = scaling.bytes_of(plan.runner.pools)
    context_bytes = memory.context_bytes(plan.device)
    min_pools = scaling.bytes_of(scaling.smallest)
    max_pools = pool_bytes
    if config.parallel.attn_dp_size > 1:  # Its ranks' pages are numbered through one pool.
        min_pools = pool_bytes
    elif pool_bytes and plan.device.type == "cuda" and config.memory_fraction is None:
        max_pools = sys.maxsize
        if config.max_total_tokens and scaling.page_bytes[FULL_ATTENTION]:
            max_pools = max(scaling.bytes_for(config.max_total_tokens), pool_bytes)
    return MemoryNeeds(
        weights=plan.weight_bytes,
        fixed=plan.fixed_bytes + context_bytes,
        asleep=buffer_bytes + context_bytes,
        min_pools=min_pools,
        context_pools=max(scaling.bytes_for(plan.runner.max_length), min_pools),
        max_pools=max_pools,
    )
