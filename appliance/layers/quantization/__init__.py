"""Linear methods: one class for each format of a linear layer's weights."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.layout import LinearModule
from appliance.config.model import QuantSpec
from appliance.layers.parameters import Parameters, QuantizedModule
from appliance.layers.quantization.awq import AWQMethod
from appliance.layers.quantization.base import LinearMethod, QuantizedMethod
from appliance.layers.quantization.fp8 import FP8Method
from appliance.layers.quantization.gptq import GPTQMethod
from appliance.layers.quantization.mxfp4 import MXFP4Method
from appliance.layers.quantization.unquantized import UnquantizedMethod

_METHODS: Mapping[str, type[QuantizedMethod[Any]]] = MappingProxyType(
    {
        "fp8": FP8Method,
        "awq": AWQMethod,
        "gptq": GPTQMethod,
        "mxfp4": MXFP4Method,
    }
)


def quantized_method(spec: QuantSpec) -> QuantizedMethod[Any]:
    return _METHODS[spec.method](spec)


def check_device(spec: QuantSpec | None, device: torch.device) -> None:
    """Ends the start if the device cannot run a model in this format. A CPU runs them all."""
    if not spec or device.type != "cuda":
        return
    major, minor = quantized_method(spec).min_capability
    if torch.cuda.get_device_capability(device) < (major, minor):
        raise StartError(
            f"{spec.method.upper()} needs a GPU of compute capability {major}.{minor} or more: "
            "use 16 bits, or AWQ"
        )


def choose_method(
    spec: QuantSpec | None, modules: Sequence[LinearModule], params: Parameters
) -> LinearMethod[Any]:
    """Returns the method for modules that run as one GEMM, and notes those that need converting."""
    if not spec:
        return UnquantizedMethod()
    method = quantized_method(spec)
    names = [params.prefix + module.name for module in modules]
    are_quantized = list(map(method.quantizes, names, modules))
    if not any(are_quantized):
        return UnquantizedMethod()
    if not all(are_quantized):
        raise StartError(f"{' and '.join(names[:3])} must all be quantized, or none of them")
    for name, module in zip(names, modules, strict=True):
        params.quantized_modules[name] = QuantizedModule(name, module.shape, fused_with=names[0])
    return method


def create_dequantized_weight(
    spec: QuantSpec | None, module: LinearModule, params: Parameters
) -> Tensor:
    """Declares a matrix that is held in the model's dtype even if the checkpoint quantizes it."""
    name = params.prefix + module.name
    if spec and not spec.quantize_on_load and quantized_method(spec).quantizes(name, module):
        params.quantized_modules[name] = QuantizedModule(
            name, module.shape, fused_with=name, is_dequantized=True
        )
    return UnquantizedMethod().create_weight([module], params)
