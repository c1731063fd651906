"""What every rank runs: its layers, with their KV and adapters."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.kernels.interface import Batch, Kernels
from appliance.models.decoder import Decoder
from appliance.models.network import Network
from appliance.parallel.mesh import Mesh
from appliance.protocol.plan import Plan
from appliance.runner.adapters import DeviceAdapters
from appliance.runner.embeddings import Given
from appliance.runner.host_pages import HostPages
from appliance.runner.kv import KvCache, Paging, copy_pages, head_buffers
from appliance.runner.lane import Lane
from appliance.runner.memory import zeros
from appliance.runner.passes import ForwardPasses
from appliance.runner.relay import Relay
from appliance.runner.slots import SlotTable


class Stage:
    def __init__(
        self,
        config: RunnerConfig,
        network: Network,
        kernels: Kernels,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        mesh: Mesh,
    ) -> None:
        spec, device, place, most = network.spec, mesh.device, mesh.place, config.max_tokens
        self.place = place
        self.table = SlotTable(config.slots, config.max_length, 1 + bool(spec.windowed), device)
        rows = (config.max_rows + 1,)  # One more for padding.
        self.batch = Batch(
            **{name: zeros(rows, torch.int32, device) for name in ("slots", "ends", "last")},
            **{
                name: zeros((most,), torch.int32, device)
                for name in ("ids", "positions", "locations")
            },
            **head_buffers(spec, most, dtype, device),
        )
        self.pagings = [Paging(self.table.slots, self.batch, config.pages * place.lanes)]
        for twin in self.table.twins:
            batch = replace(self.batch, locations=self.batch.locations.clone())
            self.pagings.append(Paging(twin, batch, config.window_pages * place.lanes))
        # The buffers that each pass fills, or reads:
        self.features = self.routes = self.shifts = self._lane = self._relay = None
        if isinstance(network, Decoder):
            self.features = network.tap(config.tapped, most) if config.tapped else None
            has_routes = config.logs_routes or config.counts_experts
            self.routes = network.tap_routes(most) if has_routes else None
            self.shifts = network.shift_positions(most) if spec.rope.sections else None
            if place.lanes > 1:
                self._lane = Lane(place.lane, self.pagings, (config.pages, config.window_pages))
                network.own_tokens = self._lane.tokens
        if place.ranks > 1:
            inputs = zeros((most, spec.hidden_size), dtype, device)
            traces = [trace for trace in (self.features, self.routes) if trace is not None]
            self._relay = Relay(mesh, self.pagings, inputs, self.shifts, traces)
        own, first = (
            self._lane.pagings if self._lane else self.pagings,
            place.layers(spec.layers)[0],
        )
        cache = KvCache(spec, network.sinks, kernels, kv_dtype, own, first)
        self.kv, self._window_kv = cache.pools
        is_traced = self._relay or self.features is not None or self.routes is not None
        trims = isinstance(network, Decoder) and not is_traced
        self.passes = ForwardPasses(
            network, cache, self._relay.inputs if self._relay else None, trims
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
            self._lane.tokens.back.zero_()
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
        self, plan: Plan, padding: list[int], given: Given | None, pulse: Callable[[], None]
    ) -> Callable[[], Tensor]:
        """The result gives the final hidden states. Other steps may be run before it is called."""
        rows, tokens = len(plan.slots) + len(padding), sum(plan.counts) + sum(padding)
        lora = self.adapters.for_step(plan, tokens, self.passes.kept(plan, tokens))
        relay, own = self._relay, None
        if relay and not self.place.rank:
            relay.inputs[:tokens], given = self.passes.embed(tokens, lora, given), None
        if relay:
            relay.take(rows, tokens)
        if lane := self._lane:
            own = lane.select(plan, tokens, self.passes.is_graphed(plan, tokens))
            lane.tokens.lora = lora and self.adapters.for_lane(own, lane.tokens.count or tokens)
        states = self.passes.run(plan, tokens, lora, given, pulse, own)
        return relay.pass_on(rows, tokens, states) if relay else lambda: states
