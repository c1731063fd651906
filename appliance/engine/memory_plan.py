"""The memory plan: divides a device among the weights, a step, the adapters and the KV pools."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from appliance.config.cache_groups import CachePool, state_pool
from appliance.config.engine import EngineConfig, RunnerConfig
from appliance.distributed.communicator import Communicator
from appliance.engine.device import choose_device, choose_dtype, choose_kv_dtype, has_own_memory
from appliance.engine.footprint import Footprint, measure_footprint
from appliance.engine.pool_sizes import adapter_capacity, num_full_pages, num_host_pages
from appliance.engine.step_size import StepMemory, StepSize, step_divisor, step_size
from appliance.kv_cache.groups.base import MemoryBudget
from appliance.kv_cache.groups.recurrent_state import SNAPSHOTS_PER_SLOT
from appliance.kv_cache.sizing import affordable_slots, size_pools
from appliance.protocol.plan import FULL_ATTENTION, PAGE_SIZE, cdiv, pages_for
from appliance.runner import memory


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The dtypes and sizes of an engine. All its ranks have the same."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    step: StepSize
    runner: RunnerConfig
    weight_bytes: int  # Of the rank that has most.
    working_bytes: int  # Of a step.
    page_bytes: tuple[int, ...]  # By cache group.
    device_bytes: int  # What all models on this rank's device may have together.

    @property
    def kv_bytes(self) -> int:
        sizes = zip(self.runner.pools, self.page_bytes, strict=True)
        snapshots = state_pool(self.runner.pools)
        return sum(pool.num_pages * size for pool, size in sizes if pool is not snapshots)

    @property
    def state_bytes(self) -> int:
        """Of a hybrid model's recurrent states."""
        snapshots = state_pool(self.runner.pools)
        return (self.step.slots + snapshots.num_pages) * self.page_bytes[-1] if snapshots else 0

    @property
    def fixed_bytes(self) -> int:
        """All that the engine takes beside the pools of KV pages and snapshots."""
        slot_bytes = self.step.slots * self.page_bytes[-1] if self.state_bytes else 0
        adapter_bytes = self.runner.adapter_space * self.dtype.itemsize
        return self.weight_bytes + self.working_bytes + adapter_bytes + slot_bytes

    def with_pools(self, pools: tuple[CachePool, ...]) -> "MemoryPlan":
        """The plan with other pools. No request gets longer, since the slots' tables stay."""
        max_length = min(self.runner.max_length, pools[FULL_ATTENTION].num_pages * PAGE_SIZE)
        return replace(self, runner=replace(self.runner, pools=pools, max_length=max_length))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def max_total_tokens(self) -> int:
        """The tokens that one DP-attention rank's sequences can have together."""
        runner = self.runner
        if not runner.pools:  # Only its slots limit an encoder.
            return runner.num_slots * runner.max_length
        return runner.pools[FULL_ATTENTION].num_pages * PAGE_SIZE

    @property
    def max_snapshots(self) -> int:
        snapshots = state_pool(self.runner.pools)
        return snapshots.num_pages if snapshots else 0

    @property
    def lacks_snapshots(self) -> bool:
        """Whether a hybrid model's running sequences would crowd out each other's snapshots."""
        return 0 < self.max_snapshots < SNAPSHOTS_PER_SLOT * self.step.slots

    def __str__(self) -> str:
        kv_pool = ""
        if self.runner.pools:
            kv_gib = self.kv_bytes / memory.GIB
            kv_pool = f"KV pool {self.max_total_tokens:,} tokens in {kv_gib:.2f} GiB, "
        if self.state_bytes:
            kv_pool += (
                f"recurrent states of {self.step.slots:,} sequences and {self.max_snapshots:,} "
                f"snapshots in {self.state_bytes / memory.GIB:.2f} GiB, "
            )
        return (
            f"{self.device}, {self.dtype_name}: weights {self.weight_bytes / memory.GIB:.2f} GiB, "
            f"{kv_pool}requests of up to {self.runner.max_length:,} tokens, steps of up to "
            f"{self.step.tokens:,} tokens and {self.step.slots:,} sequences"
        )


def plan_memory(config: EngineConfig, communicator: Communicator | None = None) -> MemoryPlan:
    """Allocates nothing. All ranks call it together, and plan for the one with least room."""
    communicator = communicator or Communicator(choose_device(config))
    device = communicator.device
    dtype = choose_dtype(config, device)
    kv_dtype = choose_kv_dtype(config, device, dtype)
    footprint = measure_footprint(config, device, dtype, kv_dtype)
    step, working_bytes, budget = _choose_step(config, footprint, dtype, communicator)

    free_host_bytes = (
        memory.free_and_total(torch.device("cpu"))[0] // config.rendezvous.num_local_ranks
    )
    budget, free_host_bytes = communicator.all_reduce_min(budget, free_host_bytes)
    weight_bytes, *page_bytes = communicator.all_reduce_max(
        footprint.weight_bytes, *footprint.page_bytes
    )
    adapters = adapter_capacity(config.adapters, footprint.specs[0], budget // dtype.itemsize)
    budget -= adapters.space * dtype.itemsize

    pools: tuple[CachePool, ...] = ()
    max_length = config.model.context_length
    host_pages = host_pages_per_snapshot = 0
    if footprint.groups:
        kv_budget = MemoryBudget(
            num_bytes=budget,
            full_attention_page_bytes=page_bytes[FULL_ATTENTION],
            num_slots=step.slots,
            step_tokens=step.tokens,
            context_length=config.model.context_length,
        )
        if not config.slots:
            step = replace(step, slots=affordable_slots(footprint.groups, page_bytes, kv_budget))
            kv_budget = replace(kv_budget, num_slots=step.slots)
        choose_full_pages = partial(num_full_pages, config, device, step.slots)
        pools = size_pools(footprint.groups, page_bytes, kv_budget, choose_full_pages)
        full_pages = pools[FULL_ATTENTION].num_pages
        max_length = min(max_length, full_pages * PAGE_SIZE)
        kv_page_bytes = page_bytes
        if snapshots := state_pool(pools):
            *kv_page_bytes, snapshot_bytes = page_bytes
            host_pages_per_snapshot = cdiv(snapshot_bytes, sum(kv_page_bytes))
        if config.offload and _can_offload(config, device):
            snapshot_pages = snapshots.num_pages * host_pages_per_snapshot if snapshots else 0
            host_pages = num_host_pages(
                config.offload, full_pages + snapshot_pages, sum(kv_page_bytes), free_host_bytes
            )

    runner = RunnerConfig(
        pools=pools,
        num_slots=step.slots,
        max_rows=step.max_rows,
        max_tokens=step.max_tokens,
        max_length=max_length,
        sampled_ids=config.model.sampled_ids,
        adapter_slots=adapters.slots,
        adapter_space=adapters.space,
        max_lora_rank=config.adapters.max_rank,
        host_pages=host_pages,
        host_pages_per_snapshot=host_pages_per_snapshot,
        pooling=config.model.pooling.mode if config.model.pooling else None,
        records_routed_experts=config.records_routed_experts,
        counts_expert_loads=config.balance is not None,
        aux_layers=_aux_layers(config),
    )
    utilization = config.memory_utilization
    usable, _ = memory.usable_and_total(device, _num_sharing(config, device), utilization)
    (usable,) = communicator.all_reduce_min(usable)
    return MemoryPlan(
        device=device,
        dtype=dtype,
        kv_dtype=kv_dtype,
        step=step,
        runner=runner,
        weight_bytes=weight_bytes,
        working_bytes=working_bytes,
        page_bytes=tuple(page_bytes),
        device_bytes=memory.bytes_for_models(device, usable, utilization),
    )


def _can_offload(config: EngineConfig, device: torch.device) -> bool:
    """Whether the default host tier suits this engine. Flags that ask for one have been checked."""
    if config.offload and config.offload.is_automatic:
        return has_own_memory(device) and config.parallel.attn_dp_size == 1
    return True


def _choose_step(
    config: EngineConfig, footprint: Footprint, dtype: torch.dtype, communicator: Communicator
) -> tuple[StepSize, int, int]:
    """The largest step of all ranks, its bytes, and those that it leaves for KV and adapters."""
    device = communicator.device
    num_ranks = _num_sharing(config, device)
    utilization = config.memory_utilization
    free_bytes, _ = memory.usable_and_total(device, num_ranks, utilization, config.memory_limit)
    free_bytes -= footprint.weight_bytes + footprint.reserved_bytes

    max_length = config.model.context_length
    if footprint.groups and footprint.page_bytes[FULL_ATTENTION]:
        # No sequence outgrows the pool, so the slots' tables need not cover a longer context.
        max_pages = max(free_bytes, 0) // footprint.page_bytes[FULL_ATTENTION]
        max_length = min(max_length, max_pages * PAGE_SIZE)
    step_memory = StepMemory(
        specs=footprint.specs, dtype=dtype, device=device, max_length=max_length
    )
    kept_bytes = 0  # A model that shares its device was promised this much KV.
    if config.memory_limit and footprint.groups:
        num_pages = pages_for(min(config.min_request_tokens, config.model.context_length))
        kept_bytes = num_pages * footprint.page_bytes[FULL_ATTENTION] * 9 // 8  # With adapters.
    divisor = step_divisor(config, step_memory, free_bytes, kept_bytes)
    if not footprint.groups and step_memory.bytes_for(step_size(config, device)) <= free_bytes:
        divisor = 1  # An encoder has no other use for the memory.
    (divisor,) = communicator.all_reduce_max(divisor)
    step = step_size(config, device, divisor)
    working_bytes = step_memory.bytes_for(step) + footprint.reserved_bytes
    budget = memory.kv_budget(
        device,
        footprint.weight_bytes,
        working_bytes,
        config.memory_fraction,
        num_ranks,
        utilization,
        config.memory_limit,
    )
    return step, working_bytes, budget


def _num_sharing(config: EngineConfig, device: torch.device) -> int:
    """The engine's ranks on this one's device."""
    is_shared = config.rendezvous.shares_gpu or device.type != "cuda"
    return config.rendezvous.num_local_ranks if is_shared else 1


def _aux_layers(config: EngineConfig) -> tuple[int, ...]:
    draft = config.speculation.model if config.speculation else None
    return draft.spec.eagle.aux_layers if draft and draft.spec.eagle else ()
