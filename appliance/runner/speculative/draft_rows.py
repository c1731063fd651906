"""Verifies draft tokens on the device."""

import numpy as np
from torch import Tensor

from appliance.kernels.buffers import PagedBatch
from appliance.kernels.download import Fence, download
from appliance.kernels.interface import Kernels
from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan


class DraftRows:
    """One step's draft tokens. Each is a row of its own, one position past the row before it.

    While the step is in flight, only the device knows how long their sequences are.
    """

    def __init__(self, plan: Plan, kernels: Kernels, by_group: list[PagedBatch]) -> None:
        self._plan = plan
        self._kernels = kernels
        self._by_group = by_group
        self._slots = by_group[0].slots
        self._batch = by_group[0].batch
        self._ids_on_host: tuple[Fence, Tensor] | None = None
        drafts = plan.draft_tokens
        table = np.zeros((len(drafts), 2 + max(map(len, drafts.values()))), np.int32)
        for entry, (decode_row, tokens) in zip(table, drafts.items(), strict=True):
            entry[: 2 + len(tokens)] = decode_row, len(tokens), *tokens
        self._table = upload(table, self._batch.ids.device)

    def fill_batch(self) -> None:
        """Puts the drafts into their rows, which `prepare_inputs` has taken for padding."""
        for slots, batch, _ in self._by_group:
            self._kernels.place_drafts(self._table, slots, batch)
        if self._plan.constrained_rows:  # Their grammars must see the drafts.
            ids = self._batch.ids[: len(self._plan.slots)]
            ids_on_host = download(ids.clone())
            self._ids_on_host = Fence(ids.device), ids_on_host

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
        self._kernels.accept_drafts(self._table, sampled, self._slots, self._batch)
