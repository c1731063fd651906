import torch
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import Lora
from appliance.kernels.reference.layers import act_and_mul


def lora_tile_size(tokens: int) -> int:
    return tokens


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    places = lora.table[:, module : module + len(widths)]
    for slot, first, count in lora.tiles[(lora.tiles[:, 2] > 0) & (lora.tiles[:, 0] >= 0)].tolist():
        tokens = lora.order[first : first + count]
        parts = out.split_with_sizes(widths, dim=1)
        for part, (offset, rank) in zip(parts, places[slot].tolist(), strict=True):
            if rank:
                a = lora.arena[offset:][: rank * inputs].view(rank, -1)
                b = lora.arena[offset + rank * inputs :][: rank * part.shape[1]].view(rank, -1)
                low = x[tokens] @ a.T if torch.is_floating_point(x) else a.T[x[tokens]]
                part.index_add_(0, tokens, (low @ b).to(out.dtype))


def gated_lora(
    gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
) -> Tensor:
    add_lora(gate_up, x, lora, module, (gate_up.shape[1] // 2,) * 2, x.shape[1])
    return act_and_mul(gate_up, activation)
