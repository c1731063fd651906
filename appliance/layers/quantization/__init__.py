"""Linear methods: one class for each format of a linear layer's weights."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.layout import LinearModule
from appliance.config.quantization import QuantSpec, WeightFormat
from appliance.layers.parameters import Parameters, QuantizedModule
from appliance.layers.quantization.awq import AWQMethod
from appliance.layers.quantization.base import LinearMethod, QuantizedMethod
from appliance.layers.quantization.fp8 import FP8Method
from appliance.layers.quantization.gptq import GPTQMethod
from appliance.layers.quantization.mxfp4 import MXFP4Method
from appliance.layers.quantization.pack_quantized import PackQuantizedMethod
from appliance.layers.quantization.unquantized import UnquantizedMethod

_METHODS: Mapping[str, type[QuantizedMethod[Any]]] = MappingProxyType(
    {
        "fp8": FP8Method,
        "awq": AWQMethod,
        "gptq": GPTQMethod,
        "mxfp4": MXFP4Method,
        "pack-quantized": PackQuantizedMethod,
    }
)


def quantized_method(format_: WeightFormat) -> QuantizedMethod[Any]:
    return _METHODS[format_.method](format_)


def check_device(spec: QuantSpec | None, device: torch.device) -> None:
    """Ends the start if the device cannot run a model in these formats. A CPU runs them all."""
    if not spec or device.type != "cuda":
        return
    for format_ in spec.formats:
        major, minor = quantized_method(format_).min_capability
        if torch.cuda.get_device_capability(device) < (major, minor):
            raise StartError(
                f"{format_.method.upper()} needs a GPU of compute capability {major}.{minor} or "
                "more: use 16 bits, or AWQ"
            )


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
            name, module.shape, format_, fused_with=name, is_dequantized=True
        )
    return UnquantizedMethod().create_weight([module], params)
