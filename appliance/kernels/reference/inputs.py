"""Builds a step's token ids, positions and KV locations from the slots' state."""

import torch
from torch import Tensor

from appliance.kernels.interface import PADDING_SLOT, Batch, Slots, locate


def prepare_inputs(layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
    row_slots = layout[:rows]
    token_offsets = layout[rows : 2 * rows + 1]
    query_lens = token_offsets.diff()
    is_real_row = row_slots != PADDING_SLOT
    num_computed = slots.computed[row_slots]
    seq_lens = torch.where(is_real_row, num_computed + query_lens, 0)
    slots.computed[row_slots[is_real_row]] = seq_lens[is_real_row]
    batch.slots[:rows] = row_slots.clamp(min=0)
    batch.ends[:rows] = seq_lens
    batch.last[:rows] = token_offsets[1:] - 1

    token_rows = torch.repeat_interleave(query_lens)
    num_tokens = len(token_rows)
    token_slots = row_slots[token_rows]
    is_real = is_real_row[token_rows]
    index_in_row = torch.arange(num_tokens, device=layout.device) - token_offsets[token_rows]
    positions = torch.where(is_real, index_in_row + num_computed[token_rows], 0)
    batch.positions[:num_tokens] = positions
    batch.ids[:num_tokens] = torch.where(is_real, slots.tokens[token_slots, positions], 0)
    batch.locations[:num_tokens] = torch.where(is_real, locate(slots, token_slots, positions), 0)
