"""Linear methods: one class for each format of a linear layer's weights."""

from collections.abc import Sequence
from typing import Any

from appliance.config.errors import StartError
from appliance.config.layout import LinearModule
from appliance.config.model import QuantSpec
from appliance.layers.quantization.base import LinearMethod
from appliance.layers.quantization.unquantized import UnquantizedMethod
from appliance.layers.quantization.weight_only import WeightOnlyMethod


def choose_method(
    spec: QuantSpec | None, modules: Sequence[LinearModule], prefix: str
) -> LinearMethod[Any]:
    """Returns the method for modules that run as one GEMM, and whose names follow `prefix`."""
    names = [prefix + module.name for module in modules]
    if not spec or not any(map(spec.covers, names)):
        return UnquantizedMethod()
    if not all(map(spec.covers, names)):
        raise StartError(f"{' and '.join(names[:3])} must all be quantized, or none of them")
    return WeightOnlyMethod(spec)
