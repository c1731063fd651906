"""Puts draft tokens into a step's batch, and verifies them against its samples."""

import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Slots, locate
from appliance.protocol.plan import NO_TOKEN, REJECTED


def place_drafts(drafts: Tensor, slots: Slots, batch: Batch) -> None:
    for entry in drafts:
        decode_row, count = entry[:2].tolist()
        planned = entry[2 : 2 + count]
        rows = slice(decode_row + 1, decode_row + 1 + count)
        slot = batch.slots[decode_row]
        depths = torch.arange(1, count + 1, device=drafts.device)
        positions = batch.positions[decode_row] + depths
        ids = torch.where(planned == NO_TOKEN, slots.tokens[slot, positions], planned)
        slots.tokens[slot, positions] = ids
        batch.ids[rows] = ids
        batch.slots[rows] = slot
        batch.ends[rows] = positions + 1
        batch.positions[rows] = positions
        batch.locations[rows] = locate(slots, slot, positions)


def accept_drafts(drafts: Tensor, sampled: Tensor, slots: Slots, batch: Batch) -> None:
    for decode_row, count in drafts[:, :2].tolist():
        rows = slice(decode_row + 1, decode_row + 1 + count)
        is_match = batch.ids[rows] == sampled[decode_row : decode_row + count]
        num_accepted = int((is_match & (sampled[rows] != NO_TOKEN)).cumprod(0).sum())
        sampled[rows][num_accepted:] = REJECTED
        slots.computed[batch.slots[decode_row]] += num_accepted
