"""DP attention: each rank attends for its own sequences, and keeps only their KV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from appliance.kernels.buffers import PagedBatch
from appliance.kernels.interface import Lora
from appliance.kernels.upload import upload
from appliance.protocol.plan import FULL_ATTENTION, PAGE_SIZE, PageCopy, Plan


@dataclass(slots=True)
class DPTokenSelection:
    """The tokens of a step whose attention this DP-attention rank computes."""

    local_indices: Tensor  # For each of this rank's tokens, its index among all.
    inverse_indices: Tensor  # For each of all tokens, its index among this rank's, or -1.
    num_local_tokens: int = 0  # 0 in a CUDA graph, which takes as many as the whole step has.
    lora: Lora | None = None  # The LoRA mapping of this rank's tokens.

    def num_selected(self, num_step_tokens: int) -> int:
        """Returns how many of `local_indices` a forward pass reads."""
        return self.num_local_tokens or num_step_tokens


class DPAttention:
    """One DP-attention rank's view of each step: its own rows, and its own page numbers.

    The scheduler numbers pages through all ranks. This rank's are moved down to begin at 1.
    """

    def __init__(
        self, rank: int, global_by_group: Sequence[PagedBatch], pool_sizes: Sequence[int]
    ) -> None:
        """`pool_sizes` has one rank's number of pages in each cache group."""
        global_batch = global_by_group[0].batch
        batch = replace(
            global_batch,
            slots=global_batch.slots.clone(),
            ends=global_batch.ends.clone(),
            last=global_batch.last.clone(),
            positions=global_batch.positions.clone(),
        )
        self.by_group = [
            PagedBatch(group.slots, replace(batch, locations=batch.locations.clone()), size)
            for group, size in zip(global_by_group, pool_sizes, strict=True)
        ]
        indices = torch.zeros(2, len(batch.ids), dtype=torch.int32, device=batch.ids.device)
        self.tokens = DPTokenSelection(local_indices=indices[0], inverse_indices=indices[1])
        self._rank = rank
        self._global_by_group = global_by_group
        self._slots: set[int] = set()  # Those of this rank's sequences.

    def with_local_pages(self, plan: Plan) -> Plan:
        """The plan, with its changes to pages as this rank must make them."""
        for admission in plan.admissions:
            if admission.attn_dp_rank == self._rank:
                self._slots.add(admission.slot)
            else:
                self._slots.discard(admission.slot)
        grants = [
            grant._replace(pages=self._local_pages(grant.group, grant.pages))
            for grant in plan.grants
        ]
        copies = []
        for group, *pages in plan.copies:
            source, target = self._local_pages(group, pages)
            if 0 < source <= self.by_group[group].num_pages:
                copies.append(PageCopy(group, source, target))
        return replace(plan, grants=grants, copies=copies)

    def select_rows(self, plan: Plan, num_tokens: int, *, is_graphed: bool) -> Plan:
        """Fills this rank's batch from the whole one, and returns a plan of its rows."""
        rows = [row for row, slot in enumerate(plan.slots) if slot in self._slots]
        local_plan = self._plan_of(plan, rows)
        starts = list(accumulate(plan.query_lens, initial=0))
        tokens = [index for row in rows for index in range(starts[row], starts[row + 1])]
        inverse = [-1] * num_tokens
        for local_index, token in enumerate(tokens):
            inverse[token] = local_index
        last = [end - 1 for end in accumulate(local_plan.query_lens)]

        columns = rows, last, tokens, inverse
        uploaded = upload(list(chain(*columns)), self.tokens.inverse_indices.device)
        device_rows, device_last, device_tokens, device_inverse = uploaded.split_with_sizes(
            [len(column) for column in columns]
        )
        self.tokens.inverse_indices[:num_tokens] = device_inverse
        self._clear_batch()
        self.tokens.num_local_tokens = 0 if is_graphed else max(len(tokens), 1)
        self.tokens.local_indices[: len(tokens)] = device_tokens
        self._fill_batch(device_rows, device_last, device_tokens)
        return local_plan

    def reset(self) -> None:
        """Makes the batch all padding, as capturing a graph needs it."""
        self._clear_batch()
        self.tokens.inverse_indices.zero_()

    def _plan_of(self, plan: Plan, rows: list[int]) -> Plan:
        first_prefill = plan.num_single_token_rows
        return Plan(
            slots=[plan.slots[row] for row in rows],
            query_lens=[plan.query_lens[row] for row in rows],
            seq_lens=[plan.seq_lens[row] for row in rows],
            prefill_pages=[
                self._local_pages(FULL_ATTENTION, plan.prefill_pages[row - first_prefill])
                for row in rows
                if row >= first_prefill
            ],
            image_spans=[
                span._replace(row=rows.index(span.row))
                for span in plan.image_spans
                if span.row in rows
            ],
        )

    def _clear_batch(self) -> None:
        self.tokens.num_local_tokens = 0
        self.tokens.local_indices.zero_()
        self.by_group[0].batch.ends.zero_()
        for group in self.by_group:
            group.batch.locations.zero_()

    def _fill_batch(self, rows: Tensor, last: Tensor, tokens: Tensor) -> None:
        source = self._global_by_group[0].batch
        batch = self.by_group[0].batch
        batch.slots[: len(rows)] = source.slots[rows]
        batch.ends[: len(rows)] = source.ends[rows]
        batch.last[: len(rows)] = last
        batch.positions[: len(tokens)] = source.positions[tokens]
        for local, global_group in zip(self.by_group, self._global_by_group, strict=True):
            offset = self._rank * local.num_pages * PAGE_SIZE
            local.batch.locations[: len(tokens)] = global_group.batch.locations[tokens] - offset

    def _local_pages(self, group: int, pages: Sequence[int]) -> list[int]:
        offset = self._rank * self.by_group[group].num_pages
        return [page - offset for page in pages]
