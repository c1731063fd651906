"""Runs an encoder's steps: whole prompts, with no KV and nothing to sample."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import PoolingMode
from appliance.kernels.download import Fence, download
from appliance.kernels.upload import upload
from appliance.models.encoder import Encoder
from appliance.protocol.plan import PAGE_SIZE, AdapterLoad, Plan
from appliance.runner.grammar_masks import TokenMasks
from appliance.runner.pooling import pool
from appliance.runner.steps import Forward, PendingStep


class EncoderRunner:
    """Has the methods of `Runner` that the engine calls."""

    def __init__(self, encoder: Encoder, mode: PoolingMode, device: torch.device) -> None:
        self.kv = torch.zeros(1, 2, 1, PAGE_SIZE, 1, 64, device=device)  # Only the null page.
        self.scratch: list[Tensor] = []
        self._encoder = encoder
        self._mode = mode

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        """It has no slots for any."""

    def forget_graphs(self) -> None:
        """It records none."""

    def record_graphs(self) -> None:
        """It records none."""

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], Forward]:
        encoder, requests = self._encoder, {a.slot: a.request for a in plan.admissions}
        columns = []
        for request in map(requests.__getitem__, plan.slots):
            positions = np.arange(len(request.prompt))
            columns.append(
                np.array([request.prompt, positions, positions >= request.second_segment])
            )
        inputs = upload(np.concatenate(columns, axis=1), self.kv.device)
        heartbeat()
        pooled = encoder.forward(inputs, plan.counts, firsts_only=self._mode == "cls")
        if self._mode != "cls":
            pooled = torch.stack([pool(row, self._mode) for row in pooled.split(plan.counts)])
        vectors = download(
            (encoder.classify(pooled) if encoder.spec.num_labels else pooled).float()
        )
        return lambda: Forward(plan, vectors, [], dict(enumerate(vectors)), graphed=False)

    def sample(self, forward: Forward, masks: TokenMasks | None) -> PendingStep:
        tokens = torch.zeros(len(forward.plan.slots), dtype=torch.int32)  # None is asked for.
        return PendingStep(Fence(self.kv.device), tokens, [], forward.hidden, [], None, False)
