import torch
from torch import Tensor

from appliance.kernels.interface import PADDING_SLOT, Batch, Slots, locate


def prepare_inputs(layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
    slot, offsets = layout[:rows], layout[rows : 2 * rows + 1]
    counts, real = offsets.diff(), slot != PADDING_SLOT
    starts = slots.computed[slot]
    ends = (starts + counts) * real
    slots.computed[slot[real]] = ends[real]
    batch.slots[:rows] = slot.clamp(min=0)
    batch.ends[:rows] = ends
    batch.last[:rows] = offsets[1:] - 1

    row = torch.repeat_interleave(counts)  # [tokens]
    tokens = len(row)
    slot, real = slot[row], real[row]
    positions = (torch.arange(tokens, device=layout.device) - offsets[row] + starts[row]) * real
    batch.positions[:tokens] = positions
    batch.ids[:tokens] = slots.tokens[slot, positions] * real
    batch.locations[:tokens] = locate(slots, slot, positions) * real
