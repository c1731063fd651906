"""Drafts on the device. Each is a row of one token, one position past the row before it."""

import torch
from torch import Tensor

from appliance.kernels.interface import locate
from appliance.kernels.upload import upload
from appliance.protocol.plan import NO_TOKEN, REJECTED, Plan
from appliance.runner.kv_pools import Paging


class Chains:
    """Only the device knows how long a sequence is while a step with drafts is in flight."""

    def __init__(self, plan: Plan, pagings: list[Paging]) -> None:
        self._pagings = pagings
        self._slots, self._batch, _ = pagings[0]
        device = self._batch.ids.device
        columns = [
            (head + depth, head, plan.slots[head], token)
            for head, chain in plan.chains.items()
            for depth, token in enumerate(chain, 1)
        ]
        self._rows, self._heads, self._owners, self._given = upload(columns, device).T

    def parallel(self) -> None:
        """After `prepare`, which has taken these rows for padding."""
        slots, batch, rows, owners = self._slots, self._batch, self._rows, self._owners
        positions = batch.positions[self._heads] + rows - self._heads
        ids = torch.where(self._given == NO_TOKEN, slots.tokens[owners, positions], self._given)
        slots.tokens[owners, positions] = batch.ids[rows] = ids
        batch.slots[rows], batch.ends[rows], batch.positions[rows] = (
            owners,
            positions + 1,
            positions,
        )
        for paging in self._pagings:
            paging.batch.locations[rows] = locate(paging.slots, owners, positions)

    def accept(self, tokens: Tensor) -> None:
        """A draft stands while it equals the sample before it. Marks the other rows' `tokens`.

        A row that gave no token falls too, so that the next step meets its fault without drafts.
        """
        rows, own = self._rows, tokens[self._rows]
        wrong = torch.zeros_like(tokens)
        wrong[rows] = ((self._batch.ids[rows] != tokens[rows - 1]) | (own == NO_TOKEN)).int()
        so_far = wrong.cumsum(0)
        stands = so_far[rows] == so_far[self._heads]
        tokens[rows] = torch.where(stands, own, REJECTED)
        self._slots.computed.index_add_(0, self._owners, stands.int())
