"""Multi-LoRA, as two small GEMMs for each adapter and module."""

import torch
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import Lora
from appliance.kernels.reference.activation import act_and_mul


def lora_tile_size(tokens: int) -> int:
    return tokens  # So that each adapter has one tile.


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    modules = lora.table[:, module : module + len(widths)]
    has_tokens = lora.tiles[:, 2] > 0
    has_adapter = lora.tiles[:, 0] >= 0
    for adapter, tile_start, tile_len in lora.tiles[has_tokens & has_adapter].tolist():
        tokens = lora.order[tile_start : tile_start + tile_len]
        parts = out.split_with_sizes(widths, dim=1)
        for part, (offset, rank) in zip(parts, modules[adapter].tolist(), strict=True):
            if not rank:
                continue
            b_start = offset + rank * inputs
            b_end = b_start + rank * part.shape[1]
            lora_a = lora.arena[offset:b_start].view(rank, -1)
            lora_b = lora.arena[b_start:b_end].view(rank, -1)
            shrunk = x[tokens] @ lora_a.T if torch.is_floating_point(x) else lora_a.T[x[tokens]]
            part.index_add_(0, tokens, (shrunk @ lora_b).to(out.dtype))


def gated_lora(
    gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
) -> Tensor:
    width = gate_up.shape[1] // 2
    add_lora(gate_up, x, lora, module, widths=(width, width), inputs=x.shape[1])
    return act_and_mul(gate_up, activation)
