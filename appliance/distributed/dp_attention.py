"""DP attention: a rank attends for the sequences of its lane, and keeps only their KV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from appliance.kernels.interface import Lora
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE, PageGrant, Plan
from appliance.runner.kv_pools import Paging

Copies = list[tuple[int, int]]


@dataclass(slots=True)
class DPTokenSelection:
    """Those of a step's tokens that this rank attends for."""

    local_indices: Tensor  # For each of this rank's tokens, its index among all.
    inverse_indices: Tensor  # For each of all tokens, its index among this rank's, or -1.
    num_local_tokens: int = 0  # A CUDA graph takes as many as the step has, and 0 says so.
    lora: Lora | None = None  # The LoRA mapping of this rank's tokens.


class DPAttention:
    """Pages are numbered through all lanes. Ours are moved down to begin at 1."""

    def __init__(self, number: int, pagings: Sequence[Paging], sizes: Sequence[int]) -> None:
        whole = pagings[0].batch
        names = "slots", "ends", "last", "positions"
        batch = replace(whole, **{name: getattr(whole, name).clone() for name in names})
        self.pagings = [
            Paging(paging.slots, replace(batch, locations=whole.locations.clone()), size)
            for paging, size in zip(pagings, sizes, strict=False)
        ]
        self.tokens = DPTokenSelection(
            *torch.zeros(2, len(whole.ids), dtype=torch.int32, device=whole.ids.device)
        )
        self._number = number
        self._all = pagings
        self._sizes = sizes
        self._slots: set[int] = set()

    def pages(self, plan: Plan) -> Plan:
        """The plan, with its changes to pages as this rank must make them."""
        for admission in plan.admissions:
            (self._slots.add if admission.attn_dp_rank == self._number else self._slots.discard)(
                admission.slot
            )
        grants = [
            PageGrant(slot, first, self._own(pages, is_window), is_window)
            for slot, first, pages, is_window in plan.grants
        ]
        copies, windows = self._copies(plan.copies, False), self._copies(plan.window_copies, True)
        return replace(plan, grants=grants, copies=copies, window_copies=windows)

    def select(self, plan: Plan, tokens: int, is_graphed: bool) -> Plan:
        """Fills our batch from the whole one, and returns our rows."""
        rows = [row for row, slot in enumerate(plan.slots) if slot in self._slots]
        starts, short = [*accumulate(plan.counts, initial=0)], plan.short_rows
        chosen = [index for row in rows for index in range(starts[row], starts[row + 1])]
        own = Plan([plan.slots[r] for r in rows], [plan.counts[r] for r in rows])
        own.ends = [plan.ends[row] for row in rows]
        own.prefill_pages = [
            self._own(plan.prefill_pages[r - short], False) for r in rows if r >= short
        ]
        back = [-1] * tokens
        for index, token in enumerate(chosen):
            back[token] = index
        columns = rows, [end - 1 for end in accumulate(own.counts)], chosen, back
        sent = upload([*chain(*columns)], self.tokens.inverse_indices.device)
        by_row, last, by_token, self.tokens.inverse_indices[:tokens] = sent.split_with_sizes(
            [*map(len, columns)]
        )

        self.clear()
        self.tokens.num_local_tokens = 0 if is_graphed else max(len(chosen), 1)
        self.tokens.local_indices[: len(chosen)] = by_token
        whole, batch = self._all[0].batch, self.pagings[0].batch
        batch.slots[: len(rows)], batch.ends[: len(rows)] = whole.slots[by_row], whole.ends[by_row]
        batch.last[: len(rows)], batch.positions[: len(chosen)] = last, whole.positions[by_token]
        for ours, theirs in zip(self.pagings, self._all, strict=True):
            below = self._number * ours.pages * PAGE_SIZE
            ours.batch.locations[: len(chosen)] = theirs.batch.locations[by_token] - below
        return own

    def clear(self) -> None:
        """All padding."""
        batch, self.tokens.num_local_tokens = self.pagings[0].batch, 0
        for part in (
            self.tokens.local_indices,
            batch.ends,
            *(p.batch.locations for p in self.pagings),
        ):
            part.zero_()

    def _own(self, pages: Sequence[int], is_window: bool) -> list[int]:
        below = self._number * self._sizes[is_window]
        return [page - below for page in pages]

    def _copies(self, copies: Copies, is_window: bool) -> Copies:
        moved = (self._own(copy, is_window) for copy in copies)
        return [(a, b) for a, b in moved if 0 < a <= self._sizes[is_window]]
