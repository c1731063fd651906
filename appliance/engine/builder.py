"""Chooses the kernels, and puts an engine together."""

import logging
from importlib.util import find_spec
from pathlib import Path

import torch

from appliance.config.engine import EngineConfig, SchedulerConfig
from appliance.config.errors import StartError, first_line
from appliance.engine.ledger import Ledger
from appliance.engine.loop import Engine
from appliance.engine.sizing import Sizes, new_weights, size_engine
from appliance.engine.warmup import warm_up
from appliance.grammar.store import GrammarStore
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.models.checkpoint import load_checkpoint, load_dummy
from appliance.models.decoder import Decoder
from appliance.models.encoder import Encoder
from appliance.models.rope import rotary_table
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
_CUDA_HEAD_DIMS = (64, 128, 256)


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
    log.info("%s", sizes)

    weights = new_weights(config.model, dtype, device)
    if config.dummy_weights:
        load_dummy(weights)
    else:
        load_checkpoint(weights, Path(config.model.folder))
    ledger = Ledger(config, weights.table)
    if config.updates.folder:
        ledger.restore()
    phases.end("load_weights")
    runner: Runner | EncoderRunner
    if isinstance(weights, Encoder):
        runner, graph_bytes = EncoderRunner(weights, limits.pooling or "cls", device), 0
    else:
        angles = rotary_table(spec.rope, spec.attention.head_dim, limits.max_length, device)
        runner = Runner(limits, Decoder(spec, weights, angles, kernels), kernels, dtype, device)
        graph_bytes = 0 if kernels is reference else _capture(config, runner, sizes)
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
    )
    store = AdapterStore(config.adapters, spec, dtype, pinned=on_gpu)
    grammars = GrammarStore(config.grammars)

    def fresh_engine() -> Engine:
        scheduler = Scheduler(schedule, store.fetch, grammars.fetch)
        return Engine(scheduler, runner, store, grammars, ledger, depth, info)

    if config.warm_up:
        warm_up(fresh_engine(), generates=not config.model.pooling)
    phases.end("warm_up")
    return fresh_engine()


def _kernels(config: EngineConfig, dtype: torch.dtype) -> Kernels:
    if dtype == torch.float32 or config.model.spec.attention.head_dim not in _CUDA_HEAD_DIMS:
        log.warning(
            "The fast kernels need a 16-bit dtype and heads of 64, 128 or 256: "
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


def _capture(config: EngineConfig, runner: Runner, sizes: Sizes) -> int:
    """Returns the memory that the graphs took."""
    before, _ = memory.free_and_total(sizes.device)
    limits, parameters = sizes.runner, sizes.weight_bytes // sizes.dtype.itemsize
    rows = min(config.max_graph_rows or limits.slots, limits.slots)
    runner.passes.capture(
        row_buckets(rows) if config.decode_graphs else [],
        token_buckets(limits.max_tokens, parameters) if config.prompt_graphs else [],
    )
    torch.cuda.empty_cache()
    return max(before - memory.free_and_total(sizes.device)[0], 0)
