"""The routed experts of each token, for requests that ask for them."""

import torch
from torch import Tensor

from appliance.kernels.buffers import PagedBatch, zeros
from appliance.kernels.download import download
from appliance.kernels.interface import locate
from appliance.protocol.plan import PAGE_SIZE, Plan


class RoutedExpertsCache:
    """A pool that stores each token's experts by page, as KV is, so that a prefix hit has them."""

    def __init__(self, step_experts: Tensor, paged: PagedBatch) -> None:
        """Each pass fills `step_experts`, which is [tokens, layers, top_k]."""
        shape = (1, 1, paged.num_pages + 1, PAGE_SIZE, *step_experts.shape[1:])
        self.pool = zeros(shape, step_experts.dtype, step_experts.device)
        self._step_experts = step_experts
        self._paged = paged

    def record(self, plan: Plan, num_tokens: int) -> dict[int, Tensor]:
        """Stores the last pass's experts, and returns those that the plan asks for, by row."""
        by_location = self.pool.flatten(0, 3)
        by_location[self._paged.batch.locations[:num_tokens]] = self._step_experts[:num_tokens]
        by_row = {}
        for span in plan.routed_expert_spans:
            positions = torch.arange(span.start, span.stop, device=self.pool.device)
            slots = torch.full_like(positions, plan.slots[span.row])
            locations = locate(self._paged.slots, slots, positions)
            by_row[span.row] = download(by_location[locations].int())
        return by_row
