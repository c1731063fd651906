"""Converts a quantized checkpoint's tensors as they are read, by its linear method."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from appliance.config.errors import StartError, first_line
from appliance.layers.parameters import Parameters
from appliance.layers.quantization.base import QuantizedMethod


def convert_checkpoint(
    tensors: Iterable[tuple[str, Tensor]],
    method: QuantizedMethod[Any],
    declared: Parameters,
    device: torch.device,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that the whole model has `declared`, given those of its checkpoint.

    A quantized module's tensors wait here until all have been read. Any other passes through.
    """
    pending: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        module, _, suffix = name.rpartition(".")
        suffix = method.aliases.get(suffix, suffix)
        is_needed = suffix in method.checkpoint_tensors
        if suffix in method.unused_tensors and not is_needed:
            continue
        if suffix == "bias" and name not in declared.tensors and not tensor.any():
            continue  # AutoGPTQ saved zeros for layers that have no bias.
        if not is_needed or module not in declared.quantized_modules:
            yield name, tensor
            continue
        pending[module][suffix] = tensor.to(device) if method.converts_on_device else tensor
        if pending[module].keys() == method.checkpoint_tensors:
            yield from _convert_module(module, pending.pop(module), method, declared)


def _convert_module(
    name: str, tensors: dict[str, Tensor], method: QuantizedMethod[Any], declared: Parameters
) -> Iterator[tuple[str, Tensor]]:
    module = declared.quantized_modules[name]
    try:
        converted = method.convert(module, tensors)
        if module.is_dequantized:
            converted = {"weight": method.dequantize(module, converted)}
    except (RuntimeError, IndexError, ValueError) as error:
        raise StartError(
            f"{name} is not in the {method.spec.method} format that config.json names "
            f"({first_line(error)[:120]}): check that the two belong together"
        ) from None
    for suffix, tensor in converted.items():
        yield f"{name}.{suffix}", tensor
