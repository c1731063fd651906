"""Converts a quantized checkpoint's tensors as they are read, by each module's linear method."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from appliance.config.errors import StartError, first_line
from appliance.layers.parameters import Parameters, QuantizedModule
from appliance.layers.quantization import quantized_method
from appliance.layers.quantization.base import QuantizedMethod

# These are skipped unless a module's method reads them, as a weight-only one does not.
_UNUSED_SCALES = frozenset({"input_scale", "activation_scale"})


def convert_checkpoint(
    tensors: Iterable[tuple[str, Tensor]], declared: Parameters, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that the whole model has `declared`, given those of its checkpoint.

    A quantized module's tensors wait here until all have been read. Any other passes through.
    """
    method_for = cache(quantized_method)  # A method compares the modules of one GEMM.
    pending: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        module_name, _, suffix = name.rpartition(".")
        module = declared.quantized_modules.get(module_name)
        if module:
            method = method_for(module.format)
            suffix = method.aliases.get(suffix, suffix)
            if suffix in method.checkpoint_tensors:
                parts = pending[module_name]
                parts[suffix] = tensor.to(device) if method.converts_on_device else tensor
                if parts.keys() == method.checkpoint_tensors:
                    yield from _convert_module(module, pending.pop(module_name), method)
                continue
            with _explain_errors(module):
                if method.is_redundant(suffix, tensor):
                    continue
        # AutoGPTQ saved zeros for layers that have no bias.
        is_empty_bias = suffix == "bias" and name not in declared.tensors and not tensor.any()
        if suffix not in _UNUSED_SCALES and not is_empty_bias:
            yield name, tensor


def _convert_module(
    module: QuantizedModule, tensors: dict[str, Tensor], method: QuantizedMethod[Any]
) -> Iterator[tuple[str, Tensor]]:
    with _explain_errors(module):
        converted = method.convert(module, tensors)
        if module.is_dequantized:
            converted = {"weight": method.dequantize(module, converted)}
    for suffix, tensor in converted.items():
        yield f"{module.name}.{suffix}", tensor


@contextmanager
def _explain_errors(module: QuantizedModule) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        raise StartError(
            f"{module.name} is not in the {module.format.method} format that config.json names "
            f"({first_line(error)[:120]}): check that the two belong together"
        ) from None
