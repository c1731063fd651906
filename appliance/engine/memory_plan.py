"""Divides the device's memory among the weights, a step, the adapters and the KV pool."""

import logging
from dataclasses import dataclass

import torch

from appliance.config.engine import EngineConfig, RunnerConfig
from appliance.config.errors import StartError
from appliance.config.kv_sharing import OffloadConfig
from appliance.config.layout import adaptable_modules, local_spec, packed_size
from appliance.config.model import EMBEDDING, HEAD, DecoderSpec, ModelSpec
from appliance.distributed.communicator import Communicator
from appliance.engine.device import choose_device, choose_dtype
from appliance.engine.step_size import StepCosts, step_divisor, step_size
from appliance.kernels.interface import FP8
from appliance.kv_cache.groups.sliding_window import least_pages
from appliance.models.builder import count_weight_bytes
from appliance.protocol.plan import PAGE_SIZE, pages_for
from appliance.runner import memory

log = logging.getLogger(__name__)
_ADAPTER_SLOTS = 128
_PACE = 512  # On an H100, a row beyond these costs twice what one within them does.
_PACED_BYTES = 16 * 10**9  # Fewer are read too soon for riding along to pay for more steps.
_WINDOW_RATIO = 0.5
_HOST_SHARE = 0.5  # Of free host memory, for a tier whose size was not given.
_COLLECTIVE_BYTES = 2 * memory.GIB  # For NCCL's buffers.
_TOWER_BYTES = 3 * memory.GIB  # For its largest input, and the cache of its results.


@dataclass(frozen=True)
class Sizes:
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    step_tokens: int
    runner: RunnerConfig
    weight_bytes: int  # Of the rank that has most.
    kv_bytes: int
    draft_rows: int  # A step with drafts has at most this many rows.

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return (
            f"{self.device}, {self.dtype_name}: weights {self.weight_bytes / memory.GIB:.2f} GiB, "
            f"KV pool {self.runner.pages * PAGE_SIZE:,} tokens in {self.kv_bytes / memory.GIB:.2f} "
            f"GiB, requests of up to {self.runner.max_length:,} tokens, steps of up to "
            f"{self.step_tokens:,} tokens and {self.runner.slots:,} sequences"
        )


def size_engine(config: EngineConfig, communicator: Communicator | None = None) -> Sizes:
    """All ranks call it, and arrive at the same pool."""
    model, spec, parallel = config.model, config.model.decoder, config.parallel
    communicator = communicator or Communicator(choose_device(config))
    device = communicator.device
    on_gpu = device.type == "cuda"
    dtype = choose_dtype(config, device)
    kv_dtype = {"auto": dtype, "fp8_e4m3": FP8, "fp8_e5m2": torch.float8_e5m2}[config.kv_dtype]
    _check_fp8(config, device)
    speculation = config.speculation
    weight_bytes = count_weight_bytes(config, dtype)
    own = local_spec(spec, parallel) if spec else model.spec
    drafts = list[DecoderSpec]()
    if speculation and speculation.model and not parallel.rank:
        drafts.append(speculation.model.spec)
    page_bytes = window_bytes = 0
    if isinstance(own, DecoderSpec):
        layers = [own.layers[index] for index in parallel.layers(own.num_layers)]
        window_bytes = memory.page_bytes([one for one in layers if one.mixer.window], kv_dtype)
        page_bytes = memory.page_bytes(layers, kv_dtype) - window_bytes
    of_all_lanes = sum(memory.page_bytes(draft.layers, dtype) for draft in drafts)
    if config.records_routed_experts and spec and spec.moe and not parallel.rank:
        of_all_lanes += PAGE_SIZE * spec.num_layers * spec.moe.top_k * 2
    page_bytes += of_all_lanes * parallel.attn_dp_size
    sharers = config.rendezvous.neighbours if config.rendezvous.shares_gpu or not on_gpu else 1
    extra_bytes = _TOWER_BYTES if model.media and on_gpu else 0
    extra_bytes += _COLLECTIVE_BYTES if parallel.world_size > 1 and on_gpu else 0
    room = memory.free_and_total(device)[0] // sharers - weight_bytes - extra_bytes
    # No sequence outgrows the pool, so its tables need not cover a longer context.
    most_tokens = max(room, 0) // max(page_bytes, 1) * PAGE_SIZE
    step_costs = StepCosts(
        specs=[own, *drafts],
        dtype=dtype,
        on_gpu=on_gpu,
        max_length=min(model.context_length, most_tokens),
    )
    (negated_divisor,) = communicator.all_reduce_min(-step_divisor(config, step_costs, room))
    step = step_size(config, on_gpu, -negated_divisor)
    slots, step_tokens = step.slots, step.tokens
    working = step_costs.bytes_for(step) + extra_bytes
    budget = memory.kv_budget(device, weight_bytes, working, config.memory_fraction, sharers)
    host_room = memory.free_and_total(torch.device("cpu"))[0] // config.rendezvous.neighbours
    budget, host_room, *most = communicator.all_reduce_min(
        budget, host_room, -page_bytes, -window_bytes, -weight_bytes
    )
    page_bytes, window_bytes, weight_bytes = (-size for size in most)
    adapter_slots, adapter_space = _adapter_room(config, own, budget // dtype.itemsize)
    budget -= adapter_space * dtype.itemsize
    if not spec:  # Its pages only count tokens.
        pages, window_pages, page_bytes = slots * (pages_for(model.context_length) + 1), 0, 0
    elif spec.window:
        costs = page_bytes, window_bytes
        pages, window_pages = _two_pools(config, budget, costs, slots, step_tokens, on_gpu)
    else:
        pages, window_pages = _pages(config, budget // page_bytes, slots, on_gpu), 0
    max_length = min(model.context_length, pages * PAGE_SIZE)
    runner = RunnerConfig(
        pages,
        slots,
        step.max_rows,
        step.max_tokens,
        max_length,
        model.sampled_ids,
        adapter_slots,
        adapter_space,
        config.adapters.max_rank,
        model.pooling.mode if model.pooling else None,
        window_pages,
        config.records_routed_experts,
        bool(config.balance),
        speculation.model.spec.eagle.aux_layers
        if speculation and speculation.model and speculation.model.spec.eagle
        else (),
        _host_pages(config.tiers, pages, page_bytes + window_bytes, host_room)
        if config.tiers
        else 0,
    )
    kv_bytes = pages * page_bytes + window_pages * window_bytes
    return Sizes(
        device, dtype, kv_dtype, step_tokens, runner, weight_bytes, kv_bytes, step.draft_rows
    )


def _check_fp8(config: EngineConfig, device: torch.device) -> None:
    models = config.model, config.speculation and config.speculation.model
    formats = [
        model.spec.quantization for model in models if model and isinstance(model.spec, DecoderSpec)
    ]
    has_fp8 = config.kv_dtype != "auto" or any(each and each.method == "fp8" for each in formats)
    if has_fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartError("FP8 needs a GPU of compute capability 8.9 or more: use 16 bits, or AWQ")


def choose_pace(config: EngineConfig, sizes: Sizes) -> int:
    """A small model's is higher, and so is a mixture's, whose experts each get few tokens."""
    if config.pace is not None or sizes.device.type != "cuda":
        return config.pace or 0
    experts = config.model.decoder and config.model.decoder.moe
    sparsity = experts.num_experts // experts.top_k if experts else 1
    return _PACE * max(sparsity, _PACED_BYTES // sizes.weight_bytes)


def _adapter_room(config: EngineConfig, spec: ModelSpec, affordable: int) -> tuple[int, int]:
    """Slots, and elements of the arena. By default, a tenth of `affordable` at most."""
    wanted, modules = config.adapters, adaptable_modules(spec)
    if not modules:
        return 0, 0
    largest = sum(packed_size(wanted.max_rank, *shape) for shape in modules.values())
    del modules[EMBEDDING], modules[HEAD]
    usual = sum(packed_size(wanted.usual_rank, *shape) for shape in modules.values())
    if wanted.slots is None:
        return _ADAPTER_SLOTS, min(max(_ADAPTER_SLOTS * usual, largest), affordable // 10)
    space = max(wanted.slots * usual, largest) if wanted.slots else 0
    if space >= affordable:
        raise StartError(
            f"too little memory for {wanted.slots} adapters: "
            "lower --max-loras-per-batch or --max-lora-rank"
        )
    return wanted.slots, space


def _host_pages(tiers: OffloadConfig, pages: int, page_bytes: int, room: int) -> int:
    if tiers.host_bytes > room:
        raise StartError(
            f"--hicache-size is {tiers.host_bytes / 1e9:g} GB, but each rank has "
            f"{room / 1e9:.1f} GB of host memory: lower it"
        )
    if tiers.host_bytes:
        return max(tiers.host_bytes // page_bytes, 1)
    wanted, affordable = int(pages * (tiers.ratio or 1)), int(room * _HOST_SHARE) // page_bytes
    if wanted > affordable and tiers.ratio:
        log.warning(f"--hicache-ratio is cut to the {affordable * PAGE_SIZE:,} tokens that fit")
    return max(min(wanted, affordable), 1)


def _pages(config: EngineConfig, affordable: int, slots: int, on_gpu: bool) -> int:
    if affordable < 1:
        raise StartError("too little memory for one KV page: raise --mem-fraction-static")
    if config.max_total_tokens is None:
        # On a GPU, what requests cannot fill still serves as cache.
        useful = slots * pages_for(config.model.context_length)
        return affordable if on_gpu else min(affordable, useful)
    wanted = config.max_total_tokens // PAGE_SIZE
    if wanted > affordable:
        log.warning(f"--max-total-tokens is cut to the {affordable * PAGE_SIZE:,} that fit")
    return min(wanted, affordable)


def _two_pools(
    config: EngineConfig,
    budget: int,
    costs: tuple[int, int],
    slots: int,
    step_tokens: int,
    on_gpu: bool,
) -> tuple[int, int]:
    """Pages of the main pool and of the windowed layers', given the bytes of one of each."""
    (main, windowed), ratio = costs, config.window_ratio or _WINDOW_RATIO
    assert config.model.decoder
    least = least_pages(config.model.decoder.window)
    windows = int(budget * ratio / (main + ratio * windowed))
    if not config.window_ratio:  # A window for each slot, as much for the cache, and a step.
        windows = min(windows, slots * least + pages_for(step_tokens))
    windows = max(windows, least)
    if windows * (main + windowed) <= budget or not main:
        windows = min(windows, budget // windowed)
        # If all layers slide, main pages cost nothing. One sequence must still fit the windows'.
        free = max(8 * windows, pages_for(config.model.context_length))
        affordable = (budget - windows * windowed) // main if main else free
        affordable = affordable if windows >= least else windows
    else:
        affordable = windows = budget // (main + windowed)
    pages = _pages(config, affordable, slots, on_gpu)
    return pages, min(windows, max(int(pages * (config.window_ratio or 1)), least), pages)
