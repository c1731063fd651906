"""INT8 weights with INT8 activations, in compressed-tensors' `int-quantized` format."""

import torch

from appliance.layers.quantization.w8a8 import W8A8Method


class Int8Method(W8A8Method):
    """Reads symmetric codes, one in each byte."""

    code_dtype = torch.int8
