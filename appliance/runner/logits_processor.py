"""The changes to the logits that some requests ask for: penalties, bias and `min_tokens`."""

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Kernels, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan
from appliance.protocol.request import Request


class LogitsProcessor:
    """Changes a step's logits in place.

    Penalties are derived from the slot's tokens in each step, so they survive preemption.
    """

    def __init__(self, kernels: Kernels, slots: Slots, batch: Batch) -> None:
        self._kernels = kernels
        self._slots = slots
        self._batch = batch
        self._penalized_slots: set[int] = set()
        self._requests: dict[int, Request] = {}  # By slot: those with a bias or `min_tokens`.
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # By slot: token ids and values.

    def admit(self, slot: int, request: Request) -> None:
        sampling = request.sampling
        device = self._batch.ends.device
        self._requests.pop(slot, None)
        self._biases.pop(slot, None)
        self._penalized_slots.discard(slot)
        if sampling.has_penalties:
            self._penalized_slots.add(slot)
        if sampling.logit_bias or sampling.min_tokens:
            self._requests[slot] = request
        if sampling.logit_bias:
            ids = upload(list(sampling.logit_bias), device)
            values = upload(list(sampling.logit_bias.values()), device, np.float32)
            self._biases[slot] = ids, values

    def apply(self, logits: Tensor, plan: Plan) -> None:
        if not self._penalized_slots.isdisjoint(plan.slots):
            self._kernels.penalize(logits, self._slots, self._batch)
        if not self._requests:
            return
        requests = {
            row: self._requests[slot]
            for row, slot in enumerate(plan.slots)
            if slot in self._requests
        }
        self._apply_biases(logits, plan, requests)
        self._forbid_early_stops(logits, requests)

    def _apply_biases(self, logits: Tensor, plan: Plan, requests: dict[int, Request]) -> None:
        rows = [row for row in requests if plan.slots[row] in self._biases]
        if not rows:
            return
        ids, values = zip(*(self._biases[plan.slots[row]] for row in rows), strict=True)
        row_of_each = upload(np.repeat(rows, [len(row_ids) for row_ids in ids]), logits.device)
        logits[row_of_each, torch.cat(ids)] += torch.cat(values)

    def _forbid_early_stops(self, logits: Tensor, requests: dict[int, Request]) -> None:
        stops = [
            (row, token, len(request.prompt) + request.sampling.min_tokens)
            for row, request in requests.items()
            if request.sampling.min_tokens
            for token in request.sampling.stop_ids
        ]
        if not stops:
            return
        rows, tokens, min_lengths = upload(stops, logits.device).T
        # With draft tokens in flight, only the device knows the lengths.
        is_early = self._batch.ends[rows] < min_lengths
        logits[rows, tokens] = logits[rows, tokens].masked_fill_(is_early, -torch.inf)
