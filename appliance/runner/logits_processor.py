"""The changes to the logits that some requests ask for: penalties, bias and `min_tokens`."""

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan
from appliance.protocol.request import Request

_MAX_HISTORY_TOKENS = 1 << 21  # Bounds the rows x length that penalties look at at once.


class LogitsProcessor:
    """Changes a step's logits in place.

    Penalties are derived from the slot's tokens in each step, so they survive preemption.
    """

    def __init__(self, slots: Slots, batch: Batch) -> None:
        self._slots = slots
        self._batch = batch
        self._requests: dict[int, Request] = {}  # By slot, and only those that ask for a change.
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # By slot: token ids and values.

    def admit(self, slot: int, request: Request) -> None:
        sampling = request.sampling
        device = self._batch.ends.device
        self._requests.pop(slot, None)
        self._biases.pop(slot, None)
        if sampling.has_penalties or sampling.logit_bias or sampling.min_tokens:
            self._requests[slot] = request
        if sampling.logit_bias:
            ids = upload(list(sampling.logit_bias), device)
            values = upload(list(sampling.logit_bias.values()), device, np.float32)
            self._biases[slot] = ids, values

    def apply(self, logits: Tensor, plan: Plan) -> None:
        if not self._requests:
            return
        requests = {
            row: self._requests[slot]
            for row, slot in enumerate(plan.slots)
            if slot in self._requests
        }
        self._apply_penalties(logits, plan, requests)
        self._apply_biases(logits, plan, requests)
        self._forbid_early_stops(logits, requests)

    def _apply_penalties(self, logits: Tensor, plan: Plan, requests: dict[int, Request]) -> None:
        penalized = [(row, each) for row, each in requests.items() if each.sampling.has_penalties]
        if not penalized:
            return
        max_length = max(plan.seq_lens[row] for row, _ in penalized)
        rows_at_once = max(_MAX_HISTORY_TOKENS // max_length, 1)
        for start in range(0, len(penalized), rows_at_once):
            self._penalize(logits, dict(penalized[start : start + rows_at_once]), max_length)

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

    def _penalize(self, logits: Tensor, requests: dict[int, Request], max_length: int) -> None:
        device = logits.device
        integers = [
            # A prompt that was given as embeddings has no tokens to penalize.
            (row, len(request.prompt), len(request.prompt) if request.embeddings else 0)
            for row, request in requests.items()
        ]
        floats = [
            (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
            for sampling in (request.sampling for request in requests.values())
        ]
        # Each of these six is [rows, 1].
        rows, prompt_lengths, starts = upload(integers, device).T[:, :, None]
        repetition, frequency, presence = upload(floats, device, np.float32).T[:, :, None]

        positions = torch.arange(max_length, device=device)
        ends = self._batch.ends[rows]
        is_token = (starts <= positions) & (positions < ends)
        repetition = torch.where(starts < ends, repetition, 1.0)
        # At other positions a row repeats its last token, and so writes the same value again.
        read_positions = torch.where(is_token, positions, ends - 1)
        tokens = self._slots.tokens[self._batch.slots[rows], read_positions].long()
        is_output = (is_token & (positions >= prompt_lengths)).float()
        counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, tokens, is_output)
        counts = counts.gather(1, tokens)
        values = logits[rows, tokens]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[rows, tokens] = values - frequency * counts - presence * (counts > 0)
