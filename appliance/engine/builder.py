"""Chooses the kernels, and puts an engine together."""

import logging
import os
import shutil
from importlib.util import find_spec

import torch
from torch import Tensor

from appliance.config.engine import DraftingConfig, EngineConfig, SchedulerConfig
from appliance.config.errors import StartError, first_line
from appliance.config.model import AttentionSpec
from appliance.engine.calibration import measure_costs
from appliance.engine.ledger import Ledger
from appliance.engine.loop import Engine
from appliance.engine.networks import new_networks, new_weights
from appliance.engine.sizing import Sizes, size_engine
from appliance.engine.warmup import warm_up
from appliance.grammar.store import GrammarStore
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.kernels.reference.compiled import compiled_kernels
from appliance.models.checkpoint import load_dummy
from appliance.models.encoder import Encoder
from appliance.models.network import MediaEncoder
from appliance.models.weights import Weights
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.runner import memory
from appliance.runner.adapter_store import AdapterStore
from appliance.runner.encoders import EncoderRunner
from appliance.runner.passes import row_buckets, token_buckets
from appliance.runner.runner import Runner
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.progress import Phases

log = logging.getLogger(__name__)


def build_engine(config: EngineConfig, phases: Phases | None = None) -> Engine:
    try:
        return _build(config, phases or Phases())
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"too little memory ({first_line(error).split('. ')[0]}): "
            "lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def _build(config: EngineConfig, phases: Phases) -> Engine:
    spec, sizes = config.model.spec, size_engine(config)
    device, dtype, limits = sizes.device, sizes.dtype, sizes.runner
    on_gpu = device.type == "cuda"
    kernels = _kernels(config, dtype) if on_gpu and not spec.encoder else reference
    has_graphs = kernels is not reference and not spec.is_foreign  # Its code may wait for the GPU.
    if config.compiles and not (on_gpu or spec.encoder):
        kernels = _compiled()
    elif config.compiles:
        log.warning("--enable-torch-compile has no effect: it is for decoders on the CPU")
    log.info("%s", sizes)

    weights = new_weights(config.model, dtype, device, is_read=not config.dummy_weights)
    if config.dummy_weights:
        load_dummy(weights)
    ledger = Ledger(config, weights)
    if config.updates.folder:
        ledger.restore()
    phases.end("load_weights")
    runner: Runner | EncoderRunner
    drafting, draft_weights = None, list[Tensor]()
    if isinstance(weights, Encoder):
        runner, graph_bytes = EncoderRunner(weights, limits.pooling or "cls", device), 0
    else:
        decoder, draft_model, draft_weights = new_networks(config, weights, kernels, limits)
        tower = weights.tower if isinstance(weights, Weights) else None
        assert tower is None or isinstance(tower, MediaEncoder)
        runner = Runner(limits, decoder, kernels, dtype, sizes.kv_dtype, device, draft_model, tower)
        graph_bytes = _capture(config, runner, sizes) if has_graphs else 0
        drafting = _drafting(config, runner, sizes)
    phases.end("capture_graphs")

    info = EngineInfo(
        device=device.type,
        dtype=sizes.dtype_name,
        max_request_tokens=limits.max_length,
        max_total_tokens=limits.pages * PAGE_SIZE,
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
        window_tokens=limits.window_pages * PAGE_SIZE,
    )
    # The CPU does a step's work while launching it, so a second step in flight would only delay.
    depth = config.depth or (2 if on_gpu else 1)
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
    )
    store = AdapterStore(config.adapters, spec, dtype, pinned=on_gpu)
    grammars = GrammarStore(config.grammars)

    def fresh_engine() -> Engine:
        scheduler = Scheduler(schedule, store.fetch, grammars.fetch)
        return Engine(scheduler, runner, store, grammars, ledger, depth, info, draft_weights)

    if config.warm_up:
        warm_up(fresh_engine(), generates=not config.model.pooling)
    phases.end("warm_up")
    return fresh_engine()


def _drafting(config: EngineConfig, runner: Runner, sizes: Sizes) -> DraftingConfig | None:
    if not (wanted := config.speculation):
        return None
    kv_share = sizes.kv_bytes / (sizes.runner.pages * PAGE_SIZE) / sizes.weight_bytes
    costs = wanted.costs or measure_costs(runner, sizes.draft_rows, wanted.length, kv_share)
    return DraftingConfig(wanted.length, bool(wanted.model), costs)


def _kernels(config: EngineConfig, dtype: torch.dtype) -> Kernels:
    models = config.model, config.speculation and config.speculation.model
    attentions = [model.spec.attention for model in models if model]
    if dtype == torch.float32 or not all(map(_suits_cuda, attentions)):
        log.warning(
            "The fast kernels need a 16-bit dtype and heads of 16 to 256 dimensions: "
            "using the reference kernels, which are much slower"
        )
        return reference
    if not (find_spec("triton") and find_spec("flashinfer")):
        raise StartError(
            'the GPU needs Triton and FlashInfer: install the extra, as in pip install ".[cuda]", '
            "or pass --device cpu"
        )
    from appliance.kernels import cuda

    return cuda


def _suits_cuda(attention: AttentionSpec) -> bool:
    if not attention.latent:
        return 16 <= attention.head_dim <= 256
    return 16 <= attention.value_dim <= 512 and attention.head_dim - attention.value_dim in (
        16,
        32,
        64,
    )


def _compiled() -> Kernels:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise StartError("--enable-torch-compile needs a C++ compiler: install g++, or set CXX")
    log.info("Compiling kernels; a first start takes a minute or two")
    return compiled_kernels()


def _capture(config: EngineConfig, runner: Runner, sizes: Sizes) -> int:
    """Returns the memory that the graphs took."""
    before, _ = memory.free_and_total(sizes.device)
    limits, parameters = sizes.runner, sizes.weight_bytes // sizes.dtype.itemsize
    rows = min(config.max_graph_rows or limits.max_rows, limits.max_rows)
    for passes in runner.all_passes:
        passes.capture(
            row_buckets(rows) if config.decode_graphs else [],
            token_buckets(limits.max_tokens, parameters) if config.prompt_graphs else [],
        )
    torch.cuda.empty_cache()
    return max(before - memory.free_and_total(sizes.device)[0], 0)
