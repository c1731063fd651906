"""Builds an engine whole: rank 0 with all its parts, or a worker rank."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from appliance.config.cache_groups import AttentionGroupSpec
from appliance.config.engine import DraftingConfig, EngineConfig, SchedulerConfig
from appliance.config.errors import StartError, first_line
from appliance.config.telemetry import TelemetryConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.expert_balancer import ExpertBalancer
from appliance.distributed.rendezvous import gather_ranks
from appliance.distributed.worker import Worker
from appliance.distributed.worker_links import DriverLink, Workers
from appliance.engine.calibration import measure_draft_costs, measure_pace
from appliance.engine.clip_monitor import ClipMonitor
from appliance.engine.compatibility import rank_settings
from appliance.engine.costs import StepCost
from appliance.engine.device import choose_device
from appliance.engine.engine import Engine
from appliance.engine.kernel_choice import choose_staging_kernel
from appliance.engine.kv_sharing import build_bootstrap_server, build_kv_sharing
from appliance.engine.loop import EngineLoop
from appliance.engine.memory_needs import planned_needs
from appliance.engine.memory_plan import MemoryPlan
from appliance.engine.metrics import EngineMetrics
from appliance.engine.monitor import Monitor
from appliance.engine.pace import Pace
from appliance.engine.pool_scaling import PoolScaling
from appliance.engine.pools import Pools
from appliance.engine.profiler import Profiler
from appliance.engine.quantization_choice import quantization_methods
from appliance.engine.random_prompts import RandomPrompts
from appliance.engine.rank import LoadedRank, load_rank
from appliance.engine.step_log import StepLog
from appliance.engine.warmup import warm_up, warm_up_long_contexts, warm_up_sizes
from appliance.grammar.store import GrammarStore
from appliance.kernels.device_profile import device_profile
from appliance.models.sharded_weights import ShardedWeights
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.step_hook import StepHook
from appliance.runner import memory
from appliance.runner.lora.adapter_store import AdapterStore
from appliance.runner.model_runner import ModelRunner
from appliance.runner.sleep import ReleasableMemory
from appliance.runner.steps import Runner
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.progress import Phases
from appliance.weight_sync.global_weights import GlobalWeights
from appliance.weight_sync.registry import WeightRegistry

log = logging.getLogger(__name__)
OnLoss = Callable[[int], None]  # Hears of a rank that has gone.
_NewTrial = Callable[[int], tuple[EngineLoop, Scheduler]]  # Takes the tokens of a step.
_DEFAULT_TELEMETRY = TelemetryConfig()


def build_engine(
    config: EngineConfig,
    telemetry: TelemetryConfig = _DEFAULT_TELEMETRY,
    phases: Phases | None = None,
    on_loss: OnLoss = lambda rank: None,
) -> Engine:
    """Builds rank 0, once all worker ranks have come."""
    with _explaining_out_of_memory():
        device = choose_device(config)
        rendezvous = None
        workers = Workers()
        if config.parallel.world_size > 1:
            rendezvous = gather_ranks(config.parallel, config.rendezvous, rank_settings(config))
            workers = Workers(rendezvous.sockets, on_loss)
        communicator = Communicator(device, config.parallel, rendezvous)
        return _build_engine(
            load_rank(config, communicator), workers, telemetry, phases or Phases()
        )


def build_worker(config: EngineConfig, on_loss: OnLoss) -> Worker:
    """Builds any rank but the first."""
    with _explaining_out_of_memory():
        device = choose_device(config)
        rendezvous = gather_ranks(config.parallel, config.rendezvous, rank_settings(config))
        driver = DriverLink(rendezvous.sockets[0], config.parallel.rank, partial(on_loss, 0))
        communicator = Communicator(device, config.parallel, rendezvous)
        rank = load_rank(config, communicator)
        weights = rank.model.weights
        assert isinstance(weights, ShardedWeights)
        state, stage, head = rank.runner_builder().worker_parts()
        return Worker(
            driver, weights=weights, state=state, stage=stage, head=head, communicator=communicator
        )


def _build_engine(
    rank: LoadedRank, workers: Workers, telemetry: TelemetryConfig, phases: Phases
) -> Engine:
    config = rank.config
    # An encoder has no KV pages to stage updates in.
    staging_kernel = None if config.model.is_encoder else choose_staging_kernel(rank.kernels)
    weights = GlobalWeights(rank.model.weights, workers, staging_kernel)
    registry = WeightRegistry(config, weights)
    if config.updates.folder:
        registry.restore()
    phases.end("load_weights")

    runner = rank.build_runner(workers)
    graph_bytes = rank.capture_graphs(runner)
    scheduler_config = _scheduler_config(rank, runner)
    phases.end("capture_graphs")

    info = _engine_info(rank, rank.plan, graph_bytes, Pace(0))
    metrics = EngineMetrics(telemetry, config.replica)
    adapter_store = AdapterStore(
        config.adapters,
        config.model.spec,
        dtype=rank.plan.dtype,
        pins_memory=rank.on_gpu,
        parallel=config.parallel,
        metrics=metrics.adapters,
    )
    grammars = GrammarStore(config.grammars)
    profiler = Profiler(on_gpu=rank.on_gpu, workers=workers, replica=config.replica)
    new_scheduler = partial(Scheduler, fetch_grammar=grammars.fetch, clock=time.monotonic)
    new_loop = partial(
        EngineLoop, profiler=profiler, depth=_depth(rank), pp_size=config.parallel.pp_size
    )

    def new_trial(step_tokens: int) -> tuple[EngineLoop, Scheduler]:
        """A scheduler of its own and no hooks, so that its steps leave no trace."""
        trial_config = replace(scheduler_config, step_tokens=step_tokens)
        scheduler = new_scheduler(trial_config, fetch_adapter=adapter_store.fetch_blank)
        return new_loop(scheduler, runner, hooks=[]), scheduler

    encoder_cache = runner.encoder_cache if isinstance(runner, ModelRunner) else None
    if config.warm_up:
        _warm_up(rank, info, new_trial)
        if isinstance(runner, ModelRunner) and rank.on_gpu and not config.model.pooling:
            runner.warm_up_lm_head()
        if isinstance(runner, ModelRunner) and config.speculation:
            runner.warm_up_drafts()
        if encoder_cache and rank.on_gpu:
            encoder_cache.warm_up()
    pace = _pace(rank, runner, info, new_trial)
    phases.end("warm_up")

    kv_sharing = build_kv_sharing(rank, runner, registry, metrics)
    scheduler = new_scheduler(
        replace(scheduler_config, pace=pace.tokens, burst_tokens=pace.burst_tokens),
        fetch_adapter=adapter_store.fetch,
        connector=kv_sharing.connector,
        fetch_media=encoder_cache.fetch if encoder_cache else None,
    )
    expert_balancer = _expert_balancer(rank, runner, weights, metrics)
    monitor = Monitor(metrics, StepCost(config.model.spec, info))
    tensors = [*rank.model.weights.tensors.values(), *rank.model.draft_tensors]
    pools = _pools(
        rank, runner, scheduler, partial(_engine_info, rank, graph_bytes=graph_bytes, pace=pace)
    )
    step_log = StepLog(telemetry.decode_log_interval, lambda: pools.info, scheduler.load)
    hooks: list[StepHook | None] = [expert_balancer, kv_sharing.offloader, monitor, step_log]
    if isinstance(runner, ModelRunner) and (clip_counter := runner.state.kv.clip_counter):
        hooks.append(ClipMonitor(clip_counter, workers, metrics.clipped_kv, config.kv_dtype))
    return Engine(
        pools=pools,
        loop=new_loop(scheduler, runner, hooks=[hook for hook in hooks if hook]),
        scheduler=scheduler,
        runner=runner,
        workers=workers,
        registry=registry,
        memory=ReleasableMemory(tensors, runner.scratch),
        adapter_store=adapter_store,
        grammars=grammars,
        profiler=profiler,
        metrics=metrics,
        monitor=monitor,
        kv_events=kv_sharing.events,
        offloader=kv_sharing.offloader,
        kv_receiver=kv_sharing.receiver,
        bootstrap_server=build_bootstrap_server(config, kv_sharing, scheduler, metrics),
        expert_balancer=expert_balancer,
    )


def _pools(
    rank: LoadedRank,
    runner: Runner,
    scheduler: Scheduler,
    describe: Callable[[MemoryPlan], EngineInfo],
) -> Pools:
    plan = rank.plan
    scaling = PoolScaling(
        first=plan.runner.pools,
        page_bytes=plan.page_bytes,
        min_tokens=min(rank.config.min_request_tokens, plan.runner.max_length),
    )
    buffer_bytes = 0
    if rank.on_gpu:
        released_bytes = plan.weight_bytes + sum(tensor.nbytes for tensor in runner.scratch)
        buffer_bytes = max(torch.cuda.memory_allocated(plan.device) - released_bytes, 0)
    needs = planned_needs(rank.config, plan, scaling, buffer_bytes)
    return Pools(plan, scaling, needs, describe, runner=runner, scheduler=scheduler)


def _warm_up(rank: LoadedRank, info: EngineInfo, new_trial: _NewTrial) -> None:
    model = rank.config.model
    step = rank.plan.step
    generates = not model.pooling
    profile = device_profile(rank.plan.device)
    warm_up(*new_trial(step.tokens), profile, info, generates=generates)
    if rank.has_cuda_kernels and model.decoder:
        prompts = RandomPrompts(info, generates=generates)
        # Beside an adapter, a quantized GEMM cannot fuse the activation, and so is another kernel.
        with_adapter = bool(info.adapter_slots and model.decoder and model.decoder.quantization)
        warm_up_sizes(*new_trial(step.max_tokens), prompts, step, with_adapter=with_adapter)
        if generates:
            num_keys = profile.prefill_split_min_keys
            warm_up_long_contexts(*new_trial(min(step.tokens, num_keys)), info, num_keys)


def _pace(rank: LoadedRank, runner: Runner, info: EngineInfo, new_trial: _NewTrial) -> Pace:
    config = rank.config
    if config.pace is not None or config.model.pooling or not rank.on_gpu:
        return Pace(config.pace or 0)
    _, scheduler = new_trial(rank.plan.step.tokens)
    pace = measure_pace(scheduler, runner, info)
    if pace.seconds is not None:
        milliseconds = 1e3 * pace.seconds
        log.info("A paced step has %d tokens, and takes %.1f ms", pace.tokens, milliseconds)
    return pace


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"too little memory ({first_line(error).split('. ')[0]}): "
            "lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def _depth(rank: LoadedRank) -> int:
    """The number of steps in flight after their forward pass."""
    if rank.config.parallel.pp_size > 1:  # Its stages overlap among themselves.
        return 1
    # The CPU does a step's work while launching it, so a second step in flight would only delay.
    return rank.config.depth or (2 if rank.on_gpu else 1)


def _scheduler_config(rank: LoadedRank, runner: Runner) -> SchedulerConfig:
    config = rank.config
    plan = rank.plan
    min_saved_tokens = None
    if rank.has_cascade_attention:
        min_saved_tokens = device_profile(plan.device).shared_prefix_min_saved_tokens
    return SchedulerConfig(
        pools=plan.runner.pools,
        num_slots=plan.step.slots,
        step_tokens=plan.step.tokens,
        enable_prefix_caching=config.share_prefixes,
        shared_prefix_min_saved_tokens=min_saved_tokens,
        adapter_slots=plan.runner.adapter_slots,
        adapter_space=plan.runner.adapter_space,
        drafting=_drafting_config(rank, runner),
        attn_dp_size=config.parallel.attn_dp_size,
        pp_size=config.parallel.pp_size,
    )


def _drafting_config(rank: LoadedRank, runner: Runner) -> DraftingConfig | None:
    speculation = rank.config.speculation
    if not (speculation and isinstance(runner, ModelRunner)):
        return None
    costs = speculation.costs or measure_draft_costs(runner, rank.plan, speculation.length)
    has_model = speculation.model is not None
    return DraftingConfig(length=speculation.length, has_model=has_model, costs=costs)


def _expert_balancer(
    rank: LoadedRank, runner: Runner, weights: GlobalWeights, metrics: EngineMetrics
) -> ExpertBalancer | None:
    config = rank.config
    decoder = config.model.decoder
    if not (config.balance and decoder and isinstance(runner, ModelRunner) and runner.expert_loads):
        return None
    return ExpertBalancer(
        config.balance,
        decoder,
        global_weights=weights,
        loads=runner.expert_loads,
        communicator=rank.communicator,
        replica=config.replica,
        move_counter=metrics.expert_moves,
    )


def _engine_info(rank: LoadedRank, plan: MemoryPlan, graph_bytes: int, pace: Pace) -> EngineInfo:
    sizes = plan.runner
    parallel = rank.config.parallel
    group_tokens: dict[str, int] = {}
    for pool in sizes.pools[1:]:
        if isinstance(pool.spec, AttentionGroupSpec):
            num_tokens = parallel.attn_dp_size * pool.num_pages * PAGE_SIZE
            group_tokens[pool.spec.name] = group_tokens.get(pool.spec.name, 0) + num_tokens
    gpu_uuid = None
    if rank.on_gpu:
        gpu_uuid = f"GPU-{torch.cuda.get_device_properties(plan.device).uuid}"
    return EngineInfo(
        device=plan.device.type,
        dtype=plan.dtype_name,
        max_request_tokens=sizes.max_length,
        max_total_tokens=parallel.attn_dp_size * plan.max_total_tokens,
        max_running_requests=sizes.num_slots,
        chunked_prefill_size=plan.step.tokens,
        weight_bytes=plan.weight_bytes,
        kv_bytes=plan.kv_bytes,
        state_bytes=plan.state_bytes,
        max_snapshots=plan.max_snapshots,
        graph_bytes=graph_bytes,
        free_bytes=memory.free_and_total(plan.device)[0] if rank.on_gpu else 0,
        gpu_uuid=gpu_uuid,
        adapter_slots=sizes.adapter_slots,
        adapter_bytes=sizes.adapter_space * plan.dtype.itemsize,
        sampled_ids=sizes.sampled_ids,
        group_tokens=group_tokens,
        ranks=parallel.world_size,
        host_tokens=sizes.host_pages * PAGE_SIZE,
        quantization_methods=quantization_methods(rank.config),
        paced_step_size=pace.tokens,
        paced_step_seconds=pace.seconds,
    )
