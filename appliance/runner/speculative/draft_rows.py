"""Verifies draft tokens on the device."""

import torch
from torch import Tensor

from appliance.kernels.buffers import PagedBatch
from appliance.kernels.download import Fence, download
from appliance.kernels.interface import locate
from appliance.kernels.upload import upload
from appliance.protocol.plan import NO_TOKEN, REJECTED, Plan


class DraftRows:
    """One step's draft tokens. Each is a row of its own, one position past the row before it.

    While the step is in flight, only the device knows how long their sequences are.
    """

    def __init__(self, plan: Plan, by_group: list[PagedBatch]) -> None:
        self._plan = plan
        self._by_group = by_group
        self._slots = by_group[0].slots
        self._batch = by_group[0].batch
        self._ids_on_host: tuple[Fence, Tensor] | None = None
        columns = [
            (decode_row + depth, decode_row, plan.slots[decode_row], token)
            for decode_row, tokens in plan.draft_tokens.items()
            for depth, token in enumerate(tokens, 1)
        ]
        uploaded = upload(columns, self._batch.ids.device)
        self._rows, self._decode_rows, self._row_slots, self._planned_tokens = uploaded.T

    def fill_batch(self) -> None:
        """Puts the drafts into their rows, which `prepare_inputs` has taken for padding."""
        batch = self._batch
        rows = self._rows
        slots = self._row_slots
        tokens = self._slots.tokens
        positions = batch.positions[self._decode_rows] + rows - self._decode_rows
        # A draft model has left its tokens in the slots. The host's guesses come with the plan.
        is_from_model = self._planned_tokens == NO_TOKEN
        ids = torch.where(is_from_model, tokens[slots, positions], self._planned_tokens)
        tokens[slots, positions] = ids
        batch.ids[rows] = ids
        batch.slots[rows] = slots
        batch.ends[rows] = positions + 1
        batch.positions[rows] = positions
        for group in self._by_group:
            group.batch.locations[rows] = locate(group.slots, slots, positions)
        if self._plan.constrained_rows:  # Their grammars must see the drafts.
            ids_on_host = download(batch.ids[: len(self._plan.slots)].clone())
            self._ids_on_host = Fence(batch.ids.device), ids_on_host

    def read_tokens(self) -> dict[int, list[int]]:
        """The drafts of a step with constrained rows, by the row that they follow."""
        assert self._ids_on_host
        fence, ids_on_host = self._ids_on_host
        fence.wait()
        ids = ids_on_host.tolist()
        return {
            row: ids[row + 1 : row + 1 + len(tokens)]
            for row, tokens in self._plan.draft_tokens.items()
        }

    def accept(self, sampled: Tensor) -> None:
        """Accepts each draft that equals the sample before it, up to the first that does not.

        The other drafts' rows of `sampled` become REJECTED. A row that gave no token is rejected
        too, so that the next step meets its fault without drafts.
        """
        rows = self._rows
        own_samples = sampled[rows]
        is_wrong = torch.zeros_like(sampled)
        is_mismatch = self._batch.ids[rows] != sampled[rows - 1]
        is_wrong[rows] = (is_mismatch | (own_samples == NO_TOKEN)).int()
        num_wrong_so_far = is_wrong.cumsum(0)
        is_accepted = num_wrong_so_far[rows] == num_wrong_so_far[self._decode_rows]
        sampled[rows] = torch.where(is_accepted, own_samples, REJECTED)
        self._slots.computed.index_add_(0, self._row_slots, is_accepted.int())
