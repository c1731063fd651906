"""Prompts that come as embeddings, and not as tokens."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.protocol.plan import Plan
from appliance.runner.transfer import upload


class Given(NamedTuple):
    indices: Tensor  # Among the step's tokens.
    vectors: Tensor  # [indices, hidden]


class GivenEmbeddings:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: dict[int, NDArray[np.float32]] = {}  # By slot, until they are all computed.

    def for_step(self, plan: Plan) -> Given | None:
        for slot, request, *_ in plan.admissions:
            self._pending.pop(slot, None)
            if request.embeddings:
                vectors = np.frombuffer(request.embeddings, np.float32)
                self._pending[slot] = vectors.reshape(len(request.prompt), -1)
        if not self._pending:
            return None
        indices: list[int] = []
        parts = []
        for row, slot in enumerate(plan.slots):
            if slot in self._pending:
                vectors, end = self._pending[slot], plan.ends[row]
                start, shift = end - plan.counts[row], plan.shift(row)
                parts.append(vectors[start:end])
                indices += range(start + shift, start + shift + len(parts[-1]))
                if end >= len(vectors):
                    del self._pending[slot]
        if not indices:
            return None
        joined = upload(np.concatenate(parts), self._device, np.float32)
        return Given(upload(indices, self._device), joined)
