"""Linear methods: one class for each format of a linear layer's weights."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from appliance.config.linear import LinearModule
from appliance.config.quantization import QuantSpec, WeightFormat
from appliance.layers.parameters import Parameters, QuantizedModule
from appliance.layers.quantization.awq import AWQMethod
from appliance.layers.quantization.base import LinearMethod, QuantizedMethod
from appliance.layers.quantization.fp8 import BoundedFP8Method, FP8Method
from appliance.layers.quantization.gptq import GPTQMethod
from appliance.layers.quantization.int8 import Int8Method
from appliance.layers.quantization.mxfp4 import MXFP4Method
from appliance.layers.quantization.nvfp4 import NVFP4Method
from appliance.layers.quantization.pack_quantized import PackQuantizedMethod
from appliance.layers.quantization.unquantized import UnquantizedMethod

_METHODS: Mapping[str, type[QuantizedMethod[Any]]] = MappingProxyType(
    {
        "fp8": FP8Method,
        "int8": Int8Method,
        "awq": AWQMethod,
        "gptq": GPTQMethod,
        "mxfp4": MXFP4Method,
        "nvfp4": NVFP4Method,
        "pack-quantized": PackQuantizedMethod,
    }
)


def quantized_method(format_: WeightFormat) -> QuantizedMethod[Any]:
    method = BoundedFP8Method if format_.activation_bound else _METHODS[format_.method]
    return method(format_)


def choose_method(
    spec: QuantSpec | None, modules: Sequence[LinearModule], params: Parameters
) -> LinearMethod[Any]:
    """Returns the method for modules that run as one GEMM, and notes those that need converting."""
    first = params.prefix + modules[0].name
    format_ = spec.format_of(first) if spec else None
    if not format_:
        return UnquantizedMethod()
    for module in modules:
        name = params.prefix + module.name
        params.quantized_modules[name] = QuantizedModule(
            name, module.shape, format_, fused_with=first
        )
    return quantized_method(format_)


def create_dequantized_weight(
    spec: QuantSpec | None, module: LinearModule, params: Parameters
) -> Tensor:
    """Declares a matrix that is held in the model's dtype even if the checkpoint quantizes it."""
    name = params.prefix + module.name
    format_ = spec.format_of(name) if spec else None
    if format_ and not format_.quantize_on_load:
        params.quantized_modules[name] = QuantizedModule(
            name, module.shape, format_.weight_only(), fused_with=name, is_dequantized=True
        )
    return UnquantizedMethod().create_weight([module], params)
