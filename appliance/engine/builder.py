"""Puts an engine together."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from appliance.config.engine import DraftingConfig, EngineConfig, SchedulerConfig
from appliance.config.errors import StartError, first_line
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_balancer import ExpertBalancer
from appliance.distributed.rendezvous import gather_ranks
from appliance.distributed.worker import Driver, Worker
from appliance.distributed.worker_links import Workers
from appliance.engine.calibration import measure_costs
from appliance.engine.device import choose_device
from appliance.engine.kernel_choice import choose_kernels, choose_stash, shares_prefixes
from appliance.engine.loop import Engine
from appliance.engine.memory_plan import Sizes, choose_pace, size_engine
from appliance.engine.profiler import Profiler
from appliance.engine.traits import kv_format, traits
from appliance.engine.warmup import warm_up
from appliance.grammar.store import GrammarStore
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.host_table import HostTable
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.kv_cache.offload.page_store import PageStore
from appliance.models.builder import LoadedModel, load_model
from appliance.models.encoder import Encoder
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.runner import memory
from appliance.runner.cuda_graphs import row_buckets, token_buckets
from appliance.runner.encoder_runner import EncoderRunner
from appliance.runner.lora.adapter_store import AdapterStore
from appliance.runner.model_runner import ModelRunner
from appliance.runner.stage import Stage
from appliance.scheduler.adapters import Fetch
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.progress import Phases
from appliance.weight_sync.checksum import tensor_sum
from appliance.weight_sync.global_weights import GlobalWeights
from appliance.weight_sync.registry import WeightRegistry

log = logging.getLogger(__name__)


OnLoss = Callable[[int], None]  # Hears of a rank that has gone.


def build_engine(
    config: EngineConfig, phases: Phases | None = None, on_loss: OnLoss = lambda rank: None
) -> Engine:
    """Rank 0."""
    with _explained():
        communicator, workers = Communicator(choose_device(config), config.parallel), Workers()
        if config.parallel.world_size > 1:
            gathered = gather_ranks(config.parallel, config.rendezvous, traits(config))
            workers = Workers(gathered.ends, on_loss)
            communicator.join(gathered, config.rendezvous)
        return _build(config, phases or Phases(), communicator, workers)


def build_worker(config: EngineConfig, on_loss: OnLoss) -> Worker:
    with _explained():
        communicator = Communicator(choose_device(config), config.parallel)
        gathered = gather_ranks(config.parallel, config.rendezvous, traits(config))
        driver = Driver(gathered.ends[0], partial(on_loss, 0))
        communicator.join(gathered, config.rendezvous)
        sizes, kernels, loaded = _load(config, communicator)
        decoder, weights = loaded.model, loaded.weights
        assert isinstance(weights, ShardedWeights) and not isinstance(decoder, Encoder)
        stage = Stage(sizes.runner, decoder, kernels, sizes.dtype, sizes.kv_dtype, communicator)
        stage.add_host_pages()
        return Worker(driver, weights, stage, communicator)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"too little memory ({first_line(error).split('. ')[0]}): "
            "lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def _load(config: EngineConfig, communicator: Communicator) -> tuple[Sizes, Kernels, LoadedModel]:
    sizes = size_engine(config, communicator)
    kernels = choose_kernels(config, sizes.dtype, communicator.device)
    log.info("%s", sizes)
    loaded = load_model(
        config,
        dtype=sizes.dtype,
        kernels=kernels,
        communicator=communicator,
        max_length=sizes.runner.max_length,
        max_step_tokens=sizes.runner.max_tokens,
        checksum=tensor_sum,
    )
    return sizes, kernels, loaded


def _build(
    config: EngineConfig, phases: Phases, communicator: Communicator, workers: Workers
) -> Engine:
    spec, parallel, (sizes, kernels, loaded) = (
        config.model.decoder,
        config.parallel,
        _load(config, communicator),
    )
    device, dtype, limits = sizes.device, sizes.dtype, sizes.runner
    on_gpu = device.type == "cuda"
    # A foreign decoder's code may wait for the GPU.
    has_graphs = (
        on_gpu
        and kernels is not reference
        and communicator.allows_graphs
        and not config.model.uses_transformers_backend
    )
    registry = WeightRegistry(
        config, GlobalWeights(loaded.weights, workers, choose_stash(kernels, on_gpu))
    )
    if config.updates.folder:
        registry.restore()
    phases.end("load_weights")
    runner: ModelRunner | EncoderRunner
    drafting, decoder = None, loaded.model
    if isinstance(decoder, Encoder):
        runner, graph_bytes = EncoderRunner(decoder, limits.pooling or "cls", device), 0
    else:
        stage = Stage(limits, decoder, kernels, dtype, sizes.kv_dtype, communicator)
        runner = ModelRunner(
            limits, decoder, kernels, stage, workers, loaded.draft_model, loaded.tower
        )
        graph_bytes = _capture(config, runner, sizes) if has_graphs else 0
        drafting = _drafting(config, runner, sizes)
    phases.end("capture_graphs")

    info = EngineInfo(
        device=device.type,
        dtype=sizes.dtype_name,
        max_request_tokens=limits.max_length,
        max_total_tokens=parallel.attn_dp_size * limits.pages * PAGE_SIZE,
        max_running_requests=limits.slots,
        chunked_prefill_size=sizes.step_tokens,
        weight_bytes=sizes.weight_bytes,
        kv_bytes=sizes.kv_bytes,
        graph_bytes=graph_bytes,
        free_bytes=memory.free_and_total(device)[0] if on_gpu else 0,
        gpu_uuid=f"GPU-{torch.cuda.get_device_properties(device).uuid}" if on_gpu else None,
        adapter_slots=limits.adapter_slots,
        adapter_bytes=limits.adapter_space * dtype.itemsize,
        sampled_ids=limits.sampled_ids,
        window_tokens=parallel.attn_dp_size * limits.window_pages * PAGE_SIZE,
        ranks=parallel.world_size,
        host_tokens=limits.host_pages * PAGE_SIZE,
    )
    # The CPU does a step's work while launching it, so a second step in flight would only delay.
    # Stages overlap among themselves.
    depth = 1 if parallel.pp_size > 1 else config.depth or (2 if on_gpu else 1)
    schedule = SchedulerConfig(
        limits.pages,
        limits.slots,
        sizes.step_tokens,
        config.share_prefixes,
        limits.adapter_slots,
        limits.adapter_space,
        has_kv=not config.model.is_encoder,
        drafting=drafting,
        window=spec.window if spec else 0,
        window_pages=limits.window_pages,
        attn_dp_size=parallel.attn_dp_size,
        stages=parallel.pp_size,
        groups_rows=shares_prefixes(config, kernels, on_gpu),
        pace=choose_pace(config, sizes),
    )
    store = AdapterStore(config.adapters, config.model.spec, dtype, on_gpu, parallel)
    grammars, profiler = GrammarStore(config.grammars), Profiler(on_gpu, workers, config.replica)

    def fresh_engine(
        trail: KVCacheEvents | None = None,
        tiers: KVOffloader | None = None,
        fetch: Fetch = store.fetch,
    ) -> Engine:
        scheduler = Scheduler(
            schedule, fetch, grammars.fetch, trail, tiers.deliver if tiers else None
        )
        parts = scheduler, runner, store, grammars, registry
        engine = Engine(*parts, depth, info, profiler, loaded.draft_tensors, parallel.pp_size)
        engine.trail, engine.tiers = trail, tiers
        return engine

    if config.warm_up:
        warm_up(fresh_engine(fetch=store.fetch_blank), generates=not config.model.pooling)
    phases.end("warm_up")
    if not isinstance(runner, ModelRunner):
        return fresh_engine()
    engine = fresh_engine(*_sharing(config, sizes, runner, registry))
    if spec and config.balance and (loads := runner.expert_loads):
        engine.balancer = ExpertBalancer(
            config.balance, spec, registry.whole, loads, communicator, config.replica
        )
    return engine


def _sharing(
    config: EngineConfig, sizes: Sizes, runner: ModelRunner, registry: WeightRegistry
) -> tuple[KVCacheEvents | None, KVOffloader | None]:
    if not (config.tiers or config.events):
        return None, None
    whole, form = registry.whole, kv_format(config, sizes)
    table = HostTable(sizes.runner.host_pages) if config.tiers else None
    saves = bool(config.tiers and config.tiers.writes)
    trail = KVCacheEvents(lambda: form + registry.fingerprint, table, saves, bool(config.events))
    if not (config.tiers and table is not None and runner.stage.host):
        return trail, None
    theirs = [description.page_bytes for description in whole.descriptions]
    pages = PageStore(table, runner.stage.host, whole.workers, theirs)
    return trail, KVOffloader(config.tiers, trail, pages, form, lambda: registry.fingerprint)


def _drafting(config: EngineConfig, runner: ModelRunner, sizes: Sizes) -> DraftingConfig | None:
    if not (wanted := config.speculation):
        return None
    kv_share = sizes.kv_bytes / (sizes.runner.pages * PAGE_SIZE) / sizes.weight_bytes
    costs = wanted.costs or measure_costs(runner, sizes.draft_rows, wanted.length, kv_share)
    return DraftingConfig(wanted.length, bool(wanted.model), costs)


def _capture(config: EngineConfig, runner: ModelRunner, sizes: Sizes) -> int:
    """Returns the memory that the graphs took."""
    before, _ = memory.free_and_total(sizes.device)
    limits, parameters = sizes.runner, sizes.weight_bytes // sizes.dtype.itemsize
    rows = min(config.max_graph_rows or limits.max_rows, limits.max_rows)
    runner.capture_graphs(
        row_buckets(rows) if config.decode_graphs else [],
        token_buckets(limits.max_tokens, parameters) if config.prompt_graphs else [],
    )
    torch.cuda.empty_cache()
    return max(before - memory.free_and_total(sizes.device)[0], 0)
