"""The weight tables that release 0.1.0 had for two families, by which it stored their versions.

It served Gemma 3 without its tower, and MiniMax M2 on the Transformers backend. An origin is a hash
of a table's shapes, so theirs are still made from those tables. And its checksums still count.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.config.model import ModelInfo
from appliance.config.weight_files import is_in_tower
from appliance.weight_sync.checksum import model_checksum, tensor_checksum

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")


class ReleasedTensor(NamedTuple):
    """One entry of such a table."""

    shape: tuple[int, ...]
    parts: list[str]  # Today's tensors that lie in it, one after the other.


def released_table(model: ModelInfo, tensors: Mapping[str, Tensor]) -> dict[str, ReleasedTensor]:
    """Returns the table that stored versions go by. For most models it is today's."""
    table = {name: ReleasedTensor(tuple(tensor.shape), [name]) for name, tensor in tensors.items()}
    spec = model.decoder
    if model.model_type == "gemma3":
        return {name: tensor for name, tensor in table.items() if not is_in_tower(name)}
    if model.model_type == "minimax_m2" and spec and spec.moe and not spec.quantization:
        return _with_stacked_experts(table, spec.moe.num_experts)
    return table


def released_checksum(
    table: Mapping[str, ReleasedTensor], checksums: Mapping[str, int], read: Callable[[str], Tensor]
) -> str:
    """Returns the checksum that 0.1.0 gave to the weights whose tensors have these `checksums`."""

    def checksum(parts: Collection[str]) -> int:
        if len(parts) == 1:
            return checksums[next(iter(parts))]
        return tensor_checksum(torch.cat([read(part) for part in parts]))

    return model_checksum({name: checksum(tensor.parts) for name, tensor in table.items()})


def _with_stacked_experts(
    table: dict[str, ReleasedTensor], num_experts: int
) -> dict[str, ReleasedTensor]:
    """The router's bias was a buffer of `transformers`, and so was not in the table."""
    stacked = {
        name: tensor
        for name, tensor in table.items()
        if ".experts." not in name and not name.endswith("correction_bias")
    }
    for found in filter(None, map(_FIRST_EXPERT.fullmatch, table)):
        hidden_size, width = table[found[0]].shape
        experts = [f"{found[1]}.{expert}" for expert in range(num_experts)]
        gate_up = [f"{expert}.{part}_proj.weight" for expert in experts for part in ("gate", "up")]
        down = [f"{expert}.down_proj.weight" for expert in experts]
        stacked[f"{found[1]}.gate_up_proj"] = ReleasedTensor(
            (num_experts, 2 * width, hidden_size), gate_up
        )
        stacked[f"{found[1]}.down_proj"] = ReleasedTensor((num_experts, hidden_size, width), down)
    return stacked
