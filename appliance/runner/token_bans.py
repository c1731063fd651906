"""The tokens that a request rules out: all but its allowed ones, and the ends of its bad words."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from appliance.kernels.interface import Batch, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan
from appliance.protocol.request import MAX_BANNED_LENGTH, Sampling

# These are finite, so that a row keeps a distribution even if they leave it no token. They outweigh
# any bias, and stay finite at any temperature.
_BANNED = -1e20
_NOT_ALLOWED = -1e25
_ANY = -1  # Pads a sequence at its start.


class TokenBans:
    """Lowers a step's logits in place. With drafts in flight, only the device knows the tokens."""

    def __init__(self, slots: Slots, batch: Batch) -> None:
        self._slots = slots
        self._batch = batch
        self._allowed: dict[int, Tensor] = {}  # By slot.
        self._sequences: dict[int, Tensor] = {}  # By slot: [sequences, MAX_BANNED_LENGTH].

    def admit(self, slot: int, sampling: Sampling) -> None:
        device = self._batch.ends.device
        self._allowed.pop(slot, None)
        self._sequences.pop(slot, None)
        if sampling.allowed_ids:
            self._allowed[slot] = upload(sampling.allowed_ids, device).long()
        if sampling.banned_sequences:
            padded = [(_ANY,) * (MAX_BANNED_LENGTH - len(s)) + s for s in sampling.banned_sequences]
            self._sequences[slot] = upload(padded, device)

    def apply(self, logits: Tensor, plan: Plan) -> None:
        if self._sequences:
            self._ban_sequences(logits, _by_row(self._sequences, plan))
        if self._allowed:
            _keep_allowed(logits, _by_row(self._allowed, plan))

    def _ban_sequences(self, logits: Tensor, by_row: dict[int, Tensor]) -> None:
        if not by_row:
            return
        rows = upload([*by_row], logits.device)
        sequences = pad_sequence([*by_row.values()], batch_first=True, padding_value=_ANY)
        starts, last = sequences[:, :, :-1], sequences[:, :, -1]
        lags = torch.arange(1 - MAX_BANNED_LENGTH, 0, device=logits.device)
        positions = self._batch.ends[rows, None] + lags
        recent = self._slots.tokens[self._batch.slots[rows, None], positions.clamp(min=0)]
        recent = recent.masked_fill_(positions < 0, _ANY)[:, None]
        is_banned = ((starts == recent) | (starts == _ANY)).all(2) & (last != _ANY)
        logits[rows] = logits[rows].scatter_add_(1, last.clamp(min=0).long(), is_banned * _BANNED)


def _keep_allowed(logits: Tensor, by_row: dict[int, Tensor]) -> None:
    for row, ids in by_row.items():
        kept = logits[row].index_select(0, ids)
        logits[row].fill_(_NOT_ALLOWED).index_copy_(0, ids, kept)


def _by_row(by_slot: dict[int, Tensor], plan: Plan) -> dict[int, Tensor]:
    return {row: by_slot[slot] for row, slot in enumerate(plan.slots) if slot in by_slot}
