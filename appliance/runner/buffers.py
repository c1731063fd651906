"""The fixed buffers from which each step reads its inputs. CUDA graphs hold their addresses."""

from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.config.model import DecoderSpec
from appliance.distributed.communicator import Communicator
from appliance.distributed.dp_attention import DPAttention
from appliance.kernels.buffers import PagedBatch, zeros
from appliance.kernels.interface import Batch, Kernels
from appliance.layers.context import ForwardBuffers
from appliance.runner.slots import SlotTable


class StepBuffers:
    """One rank's slot table, its batch in each cache group, and what else a forward pass uses."""

    def __init__(
        self,
        config: RunnerConfig,
        spec: DecoderSpec,
        dtype: torch.dtype,
        communicator: Communicator,
    ) -> None:
        device = communicator.device
        parallel = communicator.parallel
        self.slot_table = SlotTable(
            num_slots=config.num_slots,
            max_length=config.max_length,
            num_groups=len(config.pools),
            device=device,
        )
        self.batch = _new_batch(config, spec, dtype, device)
        self.by_group: list[PagedBatch] = []
        for slots, pool in zip(self.slot_table.by_group, config.pools, strict=True):
            batch = self.batch
            if self.by_group:  # The groups' batches differ only in where the KV goes.
                batch = replace(batch, locations=batch.locations.clone())
            self.by_group.append(PagedBatch(slots, batch, pool.num_pages * parallel.attn_dp_size))
        self.dp_attention = None
        if parallel.attn_dp_size > 1:
            pool_sizes = [pool.num_pages for pool in config.pools]
            self.dp_attention = DPAttention(parallel.attn_dp_rank, self.by_group, pool_sizes)
        self.forward = self._new_forward_buffers(config, spec, dtype, communicator)

    def prepare(self, kernels: Kernels, layout: Tensor, num_rows: int) -> None:
        """Fills each cache group's batch from the slots, and advances their lengths."""
        for other in self.by_group[1:]:
            other.slots.computed.copy_(self.slot_table.slots.computed)
        for slots, batch, _ in self.by_group:
            kernels.prepare_inputs(layout, num_rows, slots, batch)

    def _new_forward_buffers(
        self,
        config: RunnerConfig,
        spec: DecoderSpec,
        dtype: torch.dtype,
        communicator: Communicator,
    ) -> ForwardBuffers:
        device = communicator.device
        tokens = config.max_tokens
        aux_hidden_states = routed_experts = mrope_deltas = ngram_embeddings = streams = None
        if config.aux_layers:
            shape = (tokens, len(config.aux_layers), spec.stream_size)
            aux_hidden_states = zeros(shape, dtype, device)
        if spec.moe and (config.records_routed_experts or config.counts_expert_loads):
            routed_experts = zeros((tokens, spec.num_layers, spec.moe.top_k), torch.int16, device)
        if spec.mrope:
            mrope_deltas = zeros((6 if spec.index_block_size else 3, tokens), torch.int32, device)
        deepstack = None
        if spec.num_deepstack_layers:
            deepstack = zeros((tokens, spec.num_deepstack_layers, spec.hidden_size), dtype, device)
        if sizes := [ngrams.size for ngrams in spec.ngram_layers.values()]:
            ngram_embeddings = zeros((tokens, len(sizes), sizes[0]), dtype, device)
        if spec.streams and communicator.parallel.pp_size > 1:
            streams = zeros((tokens, spec.streams.count, spec.hidden_size), dtype, device)
        return ForwardBuffers(
            aux_hidden_states=aux_hidden_states,
            aux_layers=config.aux_layers,
            routed_experts=routed_experts,
            mrope_deltas=mrope_deltas,
            deepstack=deepstack,
            ngram_embeddings=ngram_embeddings,
            streams=streams,
            dp_tokens=self.dp_attention.tokens if self.dp_attention else None,
        )


def new_head_buffers(
    spec: DecoderSpec, num_tokens: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A batch's `queries` and `attended`, which all layers share. They suit the widest heads."""
    attention = max(spec.attention_groups, key=lambda each: each.num_heads * each.head_dim)
    queries = zeros((num_tokens, attention.num_heads, attention.head_dim), dtype, device)
    attended = zeros((num_tokens, attention.num_heads, attention.value_dim), dtype, device)
    return queries, attended


def _new_batch(
    config: RunnerConfig, spec: DecoderSpec, dtype: torch.dtype, device: torch.device
) -> Batch:
    by_row = (config.max_rows + 1,)  # One more for padding.
    by_token = (config.max_tokens,)
    queries, attended = new_head_buffers(spec, config.max_tokens, dtype, device)
    return Batch(
        slots=zeros(by_row, torch.int32, device),
        ends=zeros(by_row, torch.int32, device),
        last=zeros(by_row, torch.int32, device),
        ids=zeros(by_token, torch.int32, device),
        positions=zeros(by_token, torch.int32, device),
        locations=zeros(by_token, torch.int32, device),
        queries=queries,
        attended=attended,
        lookahead=zeros(by_token, torch.int32, device) if spec.max_image_tokens else None,
    )
