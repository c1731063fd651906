"""What every rank does first: plan its memory, choose its kernels, and load its model."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from appliance.config.cache_groups import attention_groups
from appliance.config.engine import EngineConfig
from appliance.config.layout import active_share
from appliance.distributed.communicator import Communicator
from appliance.distributed.worker_links import Workers
from appliance.engine.kernel_choice import choose_kernels, has_mla
from appliance.engine.memory_plan import MemoryPlan, plan_memory
from appliance.engine.quantization_choice import choose_quantization
from appliance.kernels import reference
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import FP8, Kernels
from appliance.models.builder import LoadedModel, load_model
from appliance.models.encoders.base import Encoder
from appliance.models.kv_scales import KVScales, read_kv_scales
from appliance.runner import memory
from appliance.runner.builder import RunnerBuilder
from appliance.runner.encoder_runner import EncoderRunner
from appliance.runner.graph_sizes import GraphSizes, decode_graph_sizes, prefill_graph_sizes
from appliance.runner.steps import Runner
from appliance.weight_sync.checksum import tensor_checksum

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedRank:
    """A rank whose weights are on its device, and from which its runner is built."""

    config: EngineConfig
    communicator: Communicator
    plan: MemoryPlan
    kernels: Kernels
    model: LoadedModel
    kv_scales: KVScales  # Of the whole model.
    ranks_attend_alike: bool  # So the key of rank 0's attention is that of every rank's.

    @property
    def on_gpu(self) -> bool:
        return self.plan.device.type == "cuda"

    @property
    def has_cuda_kernels(self) -> bool:
        return self.kernels is not reference

    @property
    def has_cascade_attention(self) -> bool:
        """Whether attention can read a shared prefix once for all its rows."""
        config = self.config
        if config.is_deterministic or not self.ranks_attend_alike:
            return False
        return self.has_cuda_kernels and not has_mla(config.model.decoder)

    def runner_builder(self) -> RunnerBuilder:
        """Returns the builder of a decoder's runner. An encoder has none."""
        model = self.model.model
        assert not isinstance(model, Encoder)
        return RunnerBuilder(
            config=self.plan.runner,
            model=model,
            kernels=self.kernels,
            communicator=self.communicator,
            dtype=self.plan.dtype,
            kv_dtype=self.plan.kv_dtype,
            kv_scales=self.kv_scales,
            ranks_attend_alike=self.ranks_attend_alike,
        )

    def build_runner(self, workers: Workers) -> Runner:
        """Builds the runner of rank 0, for a decoder or an encoder."""
        loaded = self.model
        if isinstance(loaded.model, Encoder):
            return EncoderRunner(loaded.model, self.plan.runner.pooling or "cls", self.plan.device)
        return self.runner_builder().model_runner(workers, loaded.tower, loaded.draft_model)

    def capture_graphs(self, runner: Runner) -> int:
        """Captures CUDA graphs if this model can have any. Returns the memory that they took."""
        if not (
            self.has_cuda_kernels and self.communicator.allows_graphs and self.model.allows_graphs()
        ):
            return 0
        free_before, _ = memory.free_and_total(self.plan.device)
        runner.capture_graphs(self._graph_sizes())
        torch.cuda.empty_cache()
        free_after, _ = memory.free_and_total(self.plan.device)
        return max(free_before - free_after, 0)

    def _graph_sizes(self) -> GraphSizes:
        config = self.config
        plan = self.plan
        decode: list[int] = []
        prefill: list[int] = []
        if config.decode_graphs:
            max_rows = plan.runner.max_rows
            decode = decode_graph_sizes(min(config.max_graph_rows or max_rows, max_rows))
        if config.prompt_graphs:
            prefill = prefill_graph_sizes(
                plan.runner.max_tokens,
                active_weight_bytes=int(plan.weight_bytes * active_share(config.model.spec)),
                launch_bound_flops=device_profile(plan.device).launch_bound_flops,
            )
        return GraphSizes(decode=decode, prefill=prefill)


def load_rank(config: EngineConfig, communicator: Communicator) -> LoadedRank:
    config = choose_quantization(config, communicator.device)
    plan = plan_memory(config, communicator)
    kernels = choose_kernels(config, plan.dtype, plan.device)
    log.info("%s", plan)
    if plan.lacks_snapshots:
        log.warning(
            "Only %d snapshots of recurrent state fit beside %d sequences, so under load "
            "conversations will miss the prefix cache: lower --max-running-requests",
            plan.max_snapshots,
            plan.step.slots,
        )
    kv_scales: KVScales = {}
    # Scales are calibrated for E4M3. E5M2 has about the range of float16, and needs none.
    if plan.kv_dtype == FP8 and config.model.decoder and not config.dummy_weights:
        kv_scales = read_kv_scales(Path(config.model.folder), config.model.decoder)
    model = load_model(
        config,
        dtype=plan.dtype,
        kernels=kernels,
        communicator=communicator,
        max_length=plan.runner.max_length,
        max_step_tokens=plan.runner.max_tokens,
        checksum=tensor_checksum,
    )
    return LoadedRank(
        config=config,
        communicator=communicator,
        plan=plan,
        kernels=kernels,
        model=model,
        kv_scales=kv_scales,
        ranks_attend_alike=_ranks_attend_alike(config, communicator),
    )


def _ranks_attend_alike(config: EngineConfig, communicator: Communicator) -> bool:
    """Whether all ranks cut each step's attention into the same tiles. All call it together.

    The tiles depend on a rank's rows, on its kinds of attention, and on its GPU.
    """
    parallel = config.parallel
    decoder = config.model.decoder
    if not decoder:
        return True
    if parallel.attn_dp_size > 1:
        return False
    layers = parallel.stage_layers(decoder.num_layers)
    has_groups = [int(bool(group.layers_in(layers))) for group in attention_groups(decoder)]
    device = communicator.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    traits = *has_groups, *capability
    return communicator.all_reduce_min(*traits) == communicator.all_reduce_max(*traits)
