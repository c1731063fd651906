"""What every rank runs: its layers, with their KV and adapters."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.distributed.communicator import Communicator
from appliance.distributed.dp_attention import DPAttention
from appliance.distributed.pipeline import Relay
from appliance.kernels.interface import Batch, Kernels
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.layers.context import ForwardBuffers
from appliance.models.decoder import Decoder
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import Plan
from appliance.runner.cuda_graphs import ForwardPasses
from appliance.runner.embeddings import Given
from appliance.runner.kv_pools import KvCache, Paging, copy_pages, head_buffers
from appliance.runner.lora.device_adapters import DeviceAdapters
from appliance.runner.memory import zeros
from appliance.runner.slots import SlotTable


class Stage:
    def __init__(
        self,
        config: RunnerConfig,
        network: CausalLM,
        kernels: Kernels,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        communicator: Communicator,
    ) -> None:
        spec, device, parallel, most = (
            network.spec,
            communicator.device,
            communicator.parallel,
            config.max_tokens,
        )
        self.parallel = parallel
        self.table = SlotTable(config.slots, config.max_length, 1 + bool(spec.window), device)
        rows = (config.max_rows + 1,)  # One more for padding.
        self.batch = Batch(
            **{name: zeros(rows, torch.int32, device) for name in ("slots", "ends", "last")},
            **{
                name: zeros((most,), torch.int32, device)
                for name in ("ids", "positions", "locations")
            },
            **head_buffers(spec, most, dtype, device),
        )
        self.pagings = [Paging(self.table.slots, self.batch, config.pages * parallel.attn_dp_size)]
        for twin in self.table.twins:
            batch = replace(self.batch, locations=self.batch.locations.clone())
            self.pagings.append(Paging(twin, batch, config.window_pages * parallel.attn_dp_size))
        # The buffers that each pass fills, or reads:
        self.features = self.routed_experts = self.mrope_deltas = self._lane = self._relay = None
        aux_hidden_states = None
        if config.tapped:
            aux_hidden_states = zeros((most, len(config.tapped), spec.hidden_size), dtype, device)
            self.features = aux_hidden_states.flatten(1)
        if spec.moe and (config.records_routed_experts or config.counts_experts):
            self.routed_experts = zeros(
                (most, spec.num_layers, spec.moe.top_k), torch.int16, device
            )
        if spec.mrope:
            self.mrope_deltas = zeros((3, most), torch.int32, device)
        if parallel.attn_dp_size > 1:
            self._lane = DPAttention(
                parallel.attn_dp_rank, self.pagings, (config.pages, config.window_pages)
            )
        buffers = ForwardBuffers(
            aux_hidden_states=aux_hidden_states,
            aux_layers=config.tapped,
            routed_experts=self.routed_experts,
            mrope_deltas=self.mrope_deltas,
            dp_tokens=self._lane.tokens if self._lane else None,
        )
        if parallel.world_size > 1:
            inputs = zeros((most, spec.hidden_size), dtype, device)
            traces = [trace for trace in (self.features, self.routed_experts) if trace is not None]
            self._relay = Relay(communicator, self.pagings, inputs, self.mrope_deltas, traces)
        own, first = (
            self._lane.pagings if self._lane else self.pagings,
            parallel.layers(spec.num_layers)[0],
        )
        cache = KvCache(spec, network.attention_sinks, kernels, kv_dtype, own, first)
        self.kv, self._window_kv = cache.pools
        is_traced = self._relay or self.features is not None or self.routed_experts is not None
        trims = isinstance(network, Decoder) and not is_traced
        self.passes = ForwardPasses(
            network, cache, self._relay.inputs if self._relay else None, trims, buffers
        )
        self.adapters = DeviceAdapters(config, spec, kernels, dtype, device)
        self.scratch = [
            self.kv,
            self._window_kv,
            self.adapters.arena,
        ]  # A release need not keep it.
        self.host: HostPages | None = None
        self._host_pages = config.host_pages

    def add_host_pages(self, others: Sequence[Tensor] = ()) -> None:
        """`others` are more pools with the main one's page numbers."""
        if self._host_pages:
            self.host = HostPages([self.kv, *others], self._window_kv, self._host_pages)

    def restart_graphs(self) -> None:
        if self._lane:
            self._lane.clear()
            self._lane.tokens.inverse_indices.zero_()
        self.passes.restart()

    def apply(self, plan: Plan, padding: list[int], others: Sequence[Tensor] = ()) -> Tensor:
        """Makes the plan's changes to slots and pages, and returns its layout."""
        self.adapters.admit(plan.admissions)
        if self.host:
            self.host.protect(plan.grants)
        copy_pages(others, plan.copies)  # Those have the pages of all lanes.
        plan = self._lane.pages(plan) if self._lane else plan
        copy_pages([self.kv], plan.copies)
        copy_pages([self._window_kv], plan.window_copies)
        if self.host and plan.restores:
            self.host.restore(plan.restores)
        return self.table.send(plan, padding)

    def run(
        self, plan: Plan, padding: list[int], given: Given | None, heartbeat: Callable[[], None]
    ) -> Callable[[], Tensor]:
        """The result gives the final hidden states. Other steps may be run before it is called."""
        rows, tokens = len(plan.slots) + len(padding), sum(plan.counts) + sum(padding)
        lora = self.adapters.for_step(plan, tokens, self.passes.kept(plan, tokens))
        relay, own = self._relay, None
        if relay and not self.parallel.rank:
            relay.inputs[:tokens], given = self.passes.embed(tokens, lora, given), None
        if relay:
            relay.take(rows, tokens)
        if attn_dp_rank := self._lane:
            own = attn_dp_rank.select(plan, tokens, self.passes.is_graphed(plan, tokens))
            attn_dp_rank.tokens.lora = lora and self.adapters.for_lane(
                own, attn_dp_rank.tokens.num_local_tokens or tokens
            )
        states = self.passes.run(plan, tokens, lora, given, heartbeat, own)
        return relay.pass_on(rows, tokens, states) if relay else lambda: states
