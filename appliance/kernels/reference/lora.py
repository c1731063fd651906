import torch
from torch import Tensor

from appliance.kernels.interface import Lora


def lora_tile_size(tokens: int) -> int:
    return tokens


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    places = lora.table[:, module : module + len(widths)]
    for slot, first, count in lora.tiles[lora.tiles[:, 2] > 0].tolist():
        tokens = lora.order[first : first + count]
        parts = out.split_with_sizes(widths, dim=1)
        for part, (offset, rank) in zip(parts, places[slot].tolist(), strict=True):
            if rank:
                a = lora.arena[offset:][: rank * inputs].view(rank, -1)
                b = lora.arena[offset + rank * inputs :][: rank * part.shape[1]].view(rank, -1)
                low = x[tokens] @ a.T if torch.is_floating_point(x) else a.T[x[tokens]]
                part.index_add_(0, tokens, (low @ b).to(out.dtype))
