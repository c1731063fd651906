"""Puts an engine together."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from appliance.cache.host import HostTable
from appliance.cache.trail import Trail
from appliance.config.engine import DraftingConfig, EngineConfig, SchedulerConfig
from appliance.config.errors import StartError, first_line
from appliance.engine.balancer import Balancer
from appliance.engine.calibration import measure_costs
from appliance.engine.device import choose_device
from appliance.engine.follower import Follower, Leader
from appliance.engine.kernel_choice import choose_kernels, choose_stash, shares_prefixes
from appliance.engine.ledger import Ledger
from appliance.engine.loop import Engine
from appliance.engine.networks import new_networks, new_weights
from appliance.engine.profiler import Profiler
from appliance.engine.sizing import Sizes, choose_pace, size_engine
from appliance.engine.tiers.lower import LowerTiers
from appliance.engine.tiers.store import PageStore
from appliance.engine.traits import kv_format, traits
from appliance.engine.warmup import warm_up
from appliance.engine.whole import WholeWeights
from appliance.grammar.store import GrammarStore
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.models.checkpoint import load_dummy
from appliance.models.encoder import Encoder
from appliance.models.network import MediaEncoder
from appliance.models.rank_weights import RankWeights
from appliance.models.table import WeightTable
from appliance.models.weights import Weights
from appliance.parallel.links import Followers
from appliance.parallel.meeting import meet
from appliance.parallel.mesh import Mesh
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.runner import memory
from appliance.runner.adapter_store import AdapterStore
from appliance.runner.encoders import EncoderRunner
from appliance.runner.passes import row_buckets, token_buckets
from appliance.runner.runner import Runner
from appliance.runner.stage import Stage
from appliance.scheduler.adapters import Fetch
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.progress import Phases

log = logging.getLogger(__name__)


OnLoss = Callable[[int], None]  # Hears of a rank that has gone.


def build_engine(
    config: EngineConfig, phases: Phases | None = None, on_loss: OnLoss = lambda rank: None
) -> Engine:
    """Rank 0."""
    with _explained():
        mesh, followers = Mesh(choose_device(config), config.place), Followers()
        if config.place.ranks > 1:
            met = meet(config.place, config.meeting, traits(config))
            followers = Followers(met.ends, on_loss)
            mesh.join(met, config.meeting)
        return _build(config, phases or Phases(), mesh, followers)


def build_follower(config: EngineConfig, on_loss: OnLoss) -> Follower:
    with _explained():
        mesh = Mesh(choose_device(config), config.place)
        met = meet(config.place, config.meeting, traits(config))
        leader = Leader(met.ends[0], partial(on_loss, 0))
        mesh.join(met, config.meeting)
        sizes, kernels, weights = _load(config, mesh)
        assert isinstance(weights, RankWeights)
        decoder, _, _ = new_networks(config, weights, kernels, sizes.runner, mesh)
        stage = Stage(sizes.runner, decoder, kernels, sizes.dtype, sizes.kv_dtype, mesh)
        stage.add_host_pages()
        return Follower(leader, weights, stage, mesh)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"too little memory ({first_line(error).split('. ')[0]}): "
            "lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def _load(config: EngineConfig, mesh: Mesh) -> tuple[Sizes, Kernels, WeightTable]:
    sizes = size_engine(config, mesh)
    kernels = choose_kernels(config, sizes.dtype, mesh.device)
    log.info("%s", sizes)
    is_read = not config.dummy_weights
    weights = new_weights(config.model, sizes.dtype, mesh.device, is_read, config.place)
    if config.dummy_weights:
        load_dummy(weights)
    return sizes, kernels, weights


def _build(config: EngineConfig, phases: Phases, mesh: Mesh, followers: Followers) -> Engine:
    spec, place, (sizes, kernels, weights) = config.model.spec, config.place, _load(config, mesh)
    device, dtype, limits = sizes.device, sizes.dtype, sizes.runner
    on_gpu = device.type == "cuda"
    # A foreign decoder's code may wait for the GPU.
    has_graphs = on_gpu and kernels is not reference and mesh.allows_graphs and not spec.is_foreign
    ledger = Ledger(config, WholeWeights(weights, followers, choose_stash(kernels, on_gpu)))
    if config.updates.folder:
        ledger.restore()
    phases.end("load_weights")
    runner: Runner | EncoderRunner
    drafting, draft_weights = None, list[Tensor]()
    if isinstance(weights, Encoder):
        runner, graph_bytes = EncoderRunner(weights, limits.pooling or "cls", device), 0
    else:
        decoder, draft_model, draft_weights = new_networks(config, weights, kernels, limits, mesh)
        tower = weights.tower if isinstance(weights, Weights) else None
        assert tower is None or isinstance(tower, MediaEncoder)
        stage = Stage(limits, decoder, kernels, dtype, sizes.kv_dtype, mesh)
        runner = Runner(limits, decoder, kernels, stage, followers, draft_model, tower)
        graph_bytes = _capture(config, runner, sizes) if has_graphs else 0
        drafting = _drafting(config, runner, sizes)
    phases.end("capture_graphs")

    info = EngineInfo(
        device=device.type,
        dtype=sizes.dtype_name,
        max_request_tokens=limits.max_length,
        max_total_tokens=place.lanes * limits.pages * PAGE_SIZE,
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
        window_tokens=place.lanes * limits.window_pages * PAGE_SIZE,
        ranks=place.ranks,
        host_tokens=limits.host_pages * PAGE_SIZE,
    )
    # The CPU does a step's work while launching it, so a second step in flight would only delay.
    # Stages overlap among themselves.
    depth = 1 if place.pp > 1 else config.depth or (2 if on_gpu else 1)
    schedule = SchedulerConfig(
        limits.pages,
        limits.slots,
        sizes.step_tokens,
        config.share_prefixes,
        limits.adapter_slots,
        limits.adapter_space,
        has_kv=not spec.encoder,
        drafting=drafting,
        window=spec.window,
        window_pages=limits.window_pages,
        lanes=place.lanes,
        stages=place.pp,
        groups_rows=shares_prefixes(config, kernels, on_gpu),
        pace=choose_pace(config, sizes),
    )
    store = AdapterStore(config.adapters, spec, dtype, on_gpu, place)
    grammars, profiler = GrammarStore(config.grammars), Profiler(on_gpu, followers, config.replica)

    def fresh_engine(
        trail: Trail | None = None, tiers: LowerTiers | None = None, fetch: Fetch = store.fetch
    ) -> Engine:
        scheduler = Scheduler(
            schedule, fetch, grammars.fetch, trail, tiers.deliver if tiers else None
        )
        parts = scheduler, runner, store, grammars, ledger
        engine = Engine(*parts, depth, info, profiler, draft_weights, place.pp)
        engine.trail, engine.tiers = trail, tiers
        return engine

    if config.warm_up:
        warm_up(fresh_engine(fetch=store.fetch_blank), generates=not config.model.pooling)
    phases.end("warm_up")
    if not isinstance(runner, Runner):
        return fresh_engine()
    engine = fresh_engine(*_sharing(config, sizes, runner, ledger))
    if config.balance and (loads := runner.expert_loads):
        engine.balancer = Balancer(config.balance, spec, ledger.whole, loads, mesh, config.replica)
    return engine


def _sharing(
    config: EngineConfig, sizes: Sizes, runner: Runner, ledger: Ledger
) -> tuple[Trail | None, LowerTiers | None]:
    if not (config.tiers or config.events):
        return None, None
    whole, form = ledger.whole, kv_format(config, sizes)
    table = HostTable(sizes.runner.host_pages) if config.tiers else None
    saves = bool(config.tiers and config.tiers.writes)
    trail = Trail(lambda: form + ledger.fingerprint, table, saves, bool(config.events))
    if not (config.tiers and table is not None and runner.stage.host):
        return trail, None
    theirs = [description.page_bytes for description in whole.descriptions]
    pages = PageStore(table, runner.stage.host, whole.followers, theirs)
    return trail, LowerTiers(config.tiers, trail, pages, form, lambda: ledger.fingerprint)


def _drafting(config: EngineConfig, runner: Runner, sizes: Sizes) -> DraftingConfig | None:
    if not (wanted := config.speculation):
        return None
    kv_share = sizes.kv_bytes / (sizes.runner.pages * PAGE_SIZE) / sizes.weight_bytes
    costs = wanted.costs or measure_costs(runner, sizes.draft_rows, wanted.length, kv_share)
    return DraftingConfig(wanted.length, bool(wanted.model), costs)


def _capture(config: EngineConfig, runner: Runner, sizes: Sizes) -> int:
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
