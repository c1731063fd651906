"""Changes to the logits that some requests ask for: penalties, bias and `min_tokens`."""

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan
from appliance.protocol.request import Request

_HISTORY_CELLS = 1 << 21  # Bounds the rows x length of the tokens that are looked at at once.


class LogitsProcessor:
    """Penalties are derived from the slot's tokens in each step, so they survive preemption."""

    def __init__(self, slots: Slots, batch: Batch) -> None:
        self._slots = slots
        self._batch = batch
        self._requests: dict[int, Request] = {}  # By slot, and only those that ask for a change.
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}

    def admit(self, slot: int, request: Request) -> None:
        sampling, device = request.sampling, self._batch.ends.device
        self._requests.pop(slot, None)
        self._biases.pop(slot, None)
        if sampling.has_penalties or sampling.logit_bias or sampling.min_tokens:
            self._requests[slot] = request
        if bias := sampling.logit_bias:
            values = upload(list(bias.values()), device, np.float32)
            self._biases[slot] = upload(list(bias), device), values

    def apply(self, logits: Tensor, plan: Plan) -> None:
        if not self._requests:
            return
        rows = {row: self._requests[s] for row, s in enumerate(plan.slots) if s in self._requests}
        if penalized := [item for item in rows.items() if item[1].sampling.has_penalties]:
            width = max(plan.ends[row] for row, _ in penalized)
            size = max(_HISTORY_CELLS // width, 1)
            for start in range(0, len(penalized), size):
                self._penalize(logits, dict(penalized[start : start + size]), width)
        if biased := [row for row in rows if plan.slots[row] in self._biases]:
            ids, values = zip(*(self._biases[plan.slots[row]] for row in biased), strict=True)
            owners = upload(np.repeat(biased, [len(some) for some in ids]), logits.device)
            logits[owners, torch.cat(ids)] += torch.cat(values)
        early_stops = [
            (row, token, len(request.prompt) + request.sampling.min_tokens)
            for row, request in rows.items()
            if request.sampling.min_tokens
            for token in request.sampling.stop_ids
        ]
        if early_stops:  # With drafts in flight, only the device knows the lengths.
            owners, stops, least = upload(early_stops, logits.device).T
            is_early = self._batch.ends[owners] < least
            logits[owners, stops] = logits[owners, stops].masked_fill_(is_early, -torch.inf)

    def _penalize(self, logits: Tensor, requests: dict[int, Request], width: int) -> None:
        device = logits.device
        whole = [
            (row, len(request.prompt), len(request.prompt) if request.embeddings else 0)
            for row, request in requests.items()
        ]
        fractional = [
            (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
            for sampling in (request.sampling for request in requests.values())
        ]
        rows, prompt_length, first = upload(whole, device).T[:, :, None]  # Each [rows, 1].
        repetition, frequency, presence = upload(fractional, device, np.float32).T[:, :, None]

        positions = torch.arange(width, device=device)
        ends = self._batch.ends[rows]
        inside = (first <= positions) & (positions < ends)  # Embeddings are no tokens.
        repetition = torch.where(first < ends, repetition, 1.0)
        # Outside, a row repeats its last token, and so writes the same value again.
        read = torch.where(inside, positions, ends - 1)
        tokens = self._slots.tokens[self._batch.slots[rows], read].long()
        generated = (inside & (positions >= prompt_length)).float()
        counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, tokens, generated)
        counts = counts.gather(1, tokens)
        values = logits[rows, tokens]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[rows, tokens] = values - frequency * counts - presence * (counts > 0)
