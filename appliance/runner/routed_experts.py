"""The experts that each token went to. They lie by page, as KV does, and so are cached with it."""

import torch
from torch import Tensor

from appliance.kernels.download import download
from appliance.kernels.interface import locate
from appliance.protocol.plan import PAGE_SIZE, Plan
from appliance.runner.kv_pools import Paging
from appliance.runner.memory import zeros


class RoutedExpertsCache:
    def __init__(self, latest: Tensor, paging: Paging) -> None:
        """Each pass fills `latest`, which is [tokens, layers, chosen]."""
        shape = 1, 1, paging.pages + 1, PAGE_SIZE, *latest.shape[1:]
        self.pool = zeros(shape, latest.dtype, latest.device)
        self._latest = latest
        self._paging = paging

    def record(self, plan: Plan, tokens: int) -> dict[int, Tensor]:
        """After the pass. Returns what the plan asks for, by row."""
        (slots, batch, _), kept, asked = self._paging, self.pool.flatten(0, 3), {}
        kept[batch.locations[:tokens]] = self._latest[:tokens]
        for row, start, stop in plan.routed_experts:
            positions = torch.arange(start, stop, device=kept.device)
            locations = locate(slots, torch.full_like(positions, plan.slots[row]), positions)
            asked[row] = download(kept[locations].int())
        return asked
