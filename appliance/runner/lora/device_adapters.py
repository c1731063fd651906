"""The LoRA adapters on the device, and each step's LoRA mapping."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.config.layout import adaptable_modules
from appliance.config.model import DecoderSpec
from appliance.kernels.buffers import zeros
from appliance.kernels.interface import Kernels, Lora
from appliance.kernels.upload import upload
from appliance.protocol.plan import NO_ADAPTER, Admission, Plan, cdiv
from appliance.runner.lora.adapter_store import AdapterShard

_WORDS_PER_TILE = 3


class DeviceAdapters:
    """The arena that holds the adapters, and the mappings that say which tokens take which.

    A mapping is the order of the tokens, grouped by adapter, and then the tiles of `Lora`.
    """

    def __init__(
        self,
        config: RunnerConfig,
        spec: DecoderSpec,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._config = config
        self._kernels = kernels
        self.arena = zeros((config.adapter_space or 1,), dtype, device)
        num_modules = len(adaptable_modules(spec))
        self._table = zeros((config.adapter_slots or 1, num_modules, 2), torch.int64, device)
        # Graphs read these. The second is for a part of the step: the last tokens of a trimmed
        # pass, or a DP-attention rank's tokens. No step has both.
        mappings = zeros((2, 4 * config.max_tokens + 4), torch.int32, device)
        self._step_mapping, self._subset_mapping = mappings
        self._adapter_of: dict[int, int] = {}  # From a sequence's slot to its adapter's.
        self._lm_head_adapters: set[int] = set()

    def load(
        self, slot: int, offset: int, shard: AdapterShard, *, changes_head: bool = False
    ) -> None:
        """Queues the copies before the step that needs them, so the host never waits."""
        self.arena[offset : offset + len(shard.values)].copy_(shard.values, non_blocking=True)
        table = np.add(shard.table.numpy(), [offset, 0])
        self._table[slot] = upload(table, self._table.device, np.int64)
        if changes_head:
            self._lm_head_adapters.add(slot)
        else:
            self._lm_head_adapters.discard(slot)

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            self._adapter_of.pop(admission.slot, None)
            if admission.adapter_slot != NO_ADAPTER:
                self._adapter_of[admission.slot] = admission.adapter_slot

    def for_step(self, plan: Plan, num_tokens: int, num_kept_rows: int = 0) -> Lora | None:
        """The mapping of a padded step, or None if none of its rows has an adapter."""
        if not self._adapter_of or self._adapter_of.keys().isdisjoint(plan.slots):
            return None
        lora = self._in_buffer(self._step_mapping, plan.slots, plan.query_lens, num_tokens)
        if not num_kept_rows:
            return lora
        ones = [1] * len(plan.slots)
        by_row = self._in_buffer(self._subset_mapping, plan.slots, ones, num_kept_rows)
        return replace(lora, by_row=by_row)

    def for_local_rows(self, plan: Plan, num_tokens: int) -> Lora:
        """Beside `for_step`, the mapping of the rows that this DP-attention rank attends for."""
        return self._in_buffer(self._subset_mapping, plan.slots, plan.query_lens, num_tokens)

    def for_lm_head(self, slots: list[int]) -> Lora | None:
        """The mapping of rows of one token each, or None if no adapter of theirs has a head."""
        if not (self._lm_head_adapters and self._adapter_of):
            return None
        adapter_of = {
            slot: self._adapter_of[slot]
            for slot in slots
            if self._adapter_of.get(slot) in self._lm_head_adapters
        }
        if not adapter_of:
            return None
        mapping = self._mapping(slots, [1] * len(slots), adapter_of, len(slots))
        return self._as_lora(mapping, len(slots))

    def _in_buffer(
        self, buffer: Tensor, slots: list[int], query_lens: list[int], num_tokens: int
    ) -> Lora:
        """Steps of equal `num_tokens` get tensors of the same size and address, as graphs need."""
        mapping = self._mapping(slots, query_lens, self._adapter_of, num_tokens)
        return self._as_lora(buffer[: len(mapping)].copy_(mapping), num_tokens)

    def _mapping(
        self,
        slots: list[int],
        query_lens: list[int],
        adapter_of: Mapping[int, int],
        num_tokens: int,
    ) -> Tensor:
        tokens_by_adapter: defaultdict[int, list[int]] = defaultdict(list)
        start = 0
        for slot, query_len in zip(slots, query_lens, strict=True):
            tokens_by_adapter[adapter_of.get(slot, NO_ADAPTER)] += range(start, start + query_len)
            start += query_len
        # The tokens with no adapter go last, and the padding with them.
        plain_tokens = tokens_by_adapter.pop(NO_ADAPTER, [])
        tokens_by_adapter[NO_ADAPTER] = [*plain_tokens, *range(start, num_tokens)]

        tile_size = self._kernels.lora_tile_size(num_tokens)
        order: list[int] = []
        tiles: list[int] = []
        for adapter, tokens in tokens_by_adapter.items():
            for first in range(0, len(tokens), tile_size):
                tiles += adapter, len(order) + first, min(tile_size, len(tokens) - first)
            order += tokens
        max_tiles = min(num_tokens // tile_size + self._config.adapter_slots + 1, num_tokens)
        tiles_start = _aligned(num_tokens)
        words = np.zeros(tiles_start + _WORDS_PER_TILE * max_tiles, np.int32)
        words[: len(order)] = order
        words[tiles_start : tiles_start + len(tiles)] = tiles
        return upload(words, self.arena.device)

    def _as_lora(self, mapping: Tensor, num_tokens: int) -> Lora:
        return Lora(
            arena=self.arena,
            table=self._table,
            max_rank=self._config.max_lora_rank,
            order=mapping[:num_tokens],
            tiles=mapping[_aligned(num_tokens) :].view(-1, _WORDS_PER_TILE),
            tile_size=self._kernels.lora_tile_size(num_tokens),
        )


def _aligned(num_words: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return cdiv(num_words, 4) * 4
