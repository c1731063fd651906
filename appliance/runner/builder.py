"""Puts a decoder's runner together: all of it on rank 0, and a shard of the model on the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.config.cache_groups import RecurrentStateSpec
from appliance.config.engine import RunnerConfig
from appliance.config.layout import active_share, num_dense_weights, num_expert_weights
from appliance.distributed.communicator import Communicator
from appliance.distributed.pipeline import PipelineLink
from appliance.distributed.worker_links import Workers
from appliance.kernels.buffers import zeros
from appliance.kernels.interface import Kernels
from appliance.models.decoder import Decoder
from appliance.models.interfaces import CausalLM, MediaEncoder
from appliance.models.kv_scales import KVScales, shard_kv_scales
from appliance.protocol.plan import FULL_ATTENTION
from appliance.runner.buffers import StepBuffers
from appliance.runner.device_state import DeviceState
from appliance.runner.encoder_cache import EncoderCache
from appliance.runner.expert_loads import ExpertLoads
from appliance.runner.kv_pools import KVPools
from appliance.runner.lora.device_adapters import DeviceAdapters
from appliance.runner.model_runner import ModelRunner
from appliance.runner.recurrent_states import RecurrentStates
from appliance.runner.routed_experts import RoutedExpertsCache
from appliance.runner.sharded_head import ShardedHead
from appliance.runner.speculative.drafters import new_drafter
from appliance.runner.stage import Stage


@dataclass(frozen=True, kw_only=True)
class RunnerBuilder:
    """What every part of one rank's runner is built from."""

    config: RunnerConfig
    model: CausalLM
    kernels: Kernels
    communicator: Communicator
    dtype: torch.dtype
    kv_dtype: torch.dtype
    kv_scales: KVScales
    ranks_attend_alike: bool

    def model_runner(
        self, workers: Workers, tower: MediaEncoder | None, draft_model: CausalLM | None
    ) -> ModelRunner:
        """Builds the runner of rank 0, which samples and drives the other ranks."""
        config = self.config
        buffers = self._buffers()
        drafter = new_drafter(config, draft_model, self.kernels, buffers) if draft_model else None
        extra_pools = drafter.kv.pools + drafter.kv.index_pools if drafter else []
        routed_experts = expert_loads = None
        moe = self.model.spec.moe
        step_experts = buffers.forward.routed_experts
        if step_experts is not None and config.records_routed_experts:
            routed_experts = RoutedExpertsCache(step_experts, buffers.by_group[FULL_ATTENTION])
            extra_pools.append(routed_experts.pool)
        if moe and step_experts is not None and config.counts_expert_loads:
            num_redundant = self.communicator.parallel.num_redundant_experts
            expert_loads = ExpertLoads(step_experts, moe.num_experts, num_redundant)
        state = self._state(buffers, extra_pools)
        return ModelRunner(
            config,
            self.model,
            self.kernels,
            state=state,
            stage=self._stage(state, workers),
            sharded_head=self._sharded_head(state, workers),
            workers=workers,
            encoder_cache=self._encoder_cache(tower) if tower else None,
            drafter=drafter,
            routed_experts=routed_experts,
            expert_loads=expert_loads,
        )

    def worker_parts(self) -> tuple[DeviceState, Stage, ShardedHead | None]:
        """Builds what a rank other than 0 runs."""
        buffers = self._buffers()
        state = self._state(buffers, extra_pools=[])
        return state, self._stage(state, Workers()), self._sharded_head(state, Workers())

    def _sharded_head(self, state: DeviceState, workers: Workers) -> ShardedHead | None:
        head = self.model.lm_head if isinstance(self.model, Decoder) else None
        if not head or self.communicator.parallel.tp_size == 1:
            return None
        return ShardedHead(head, self.communicator, state.adapters, workers)

    def _stage(self, state: DeviceState, workers: Workers) -> Stage:
        link = self._link(state.buffers)
        return Stage(
            self.model, state, link, workers=workers, ranks_attend_alike=self.ranks_attend_alike
        )

    def _encoder_cache(self, tower: MediaEncoder) -> EncoderCache:
        spec = self.model.spec  # This rank's share, since it alone runs the tower.
        num_weights = (num_dense_weights(spec) + num_expert_weights(spec)) * active_share(spec)
        return EncoderCache(tower, self.communicator.device, token_flops=int(2 * num_weights))

    def _buffers(self) -> StepBuffers:
        return StepBuffers(self.config, self.model.spec, self.dtype, self.communicator)

    def _state(self, buffers: StepBuffers, extra_pools: Sequence[Tensor]) -> DeviceState:
        spec = self.model.spec
        dp_attention = buffers.dp_attention
        stage_layers = self.communicator.parallel.stage_layers(spec.num_layers)
        kv = KVPools(
            self.model,
            self.kernels,
            dtype=self.kv_dtype,
            by_group=dp_attention.by_group if dp_attention else buffers.by_group,
            stage_layers=stage_layers,
            scales=shard_kv_scales(self.kv_scales, self.communicator.parallel),
        )
        recurrent = None
        last_group = self.config.pools[-1].spec
        if isinstance(last_group, RecurrentStateSpec):
            recurrent = RecurrentStates(
                last_group, self.kernels, buffers.by_group[-1], stage_layers
            )
        device = self.communicator.device
        adapters = DeviceAdapters(self.config, spec, self.kernels, self.dtype, device)
        return DeviceState(
            buffers, kv, adapters, recurrent=recurrent, extra_pools=extra_pools, config=self.config
        )

    def _link(self, buffers: StepBuffers) -> PipelineLink | None:
        if self.communicator.parallel.world_size == 1:
            return None
        shape = (self.config.max_tokens, self.model.spec.hidden_size)
        forward = buffers.forward
        layer_outputs = forward.aux_hidden_states, forward.routed_experts, forward.streams
        token_inputs = [forward.ngram_embeddings, forward.deepstack]
        if forward.mrope_deltas is not None:
            token_inputs += forward.mrope_deltas.unbind()
        return PipelineLink(
            self.communicator,
            buffers.by_group,
            inputs=zeros(shape, self.dtype, self.communicator.device),
            token_inputs=[tensor for tensor in token_inputs if tensor is not None],
            layer_outputs=[tensor for tensor in layer_outputs if tensor is not None],
        )
