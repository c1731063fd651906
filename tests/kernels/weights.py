"""Random weights in each format that the kernels read."""

from dataclasses import replace

import torch

from appliance.config.quantization import code_bits
from appliance.kernels.interface import FP8, ExpertWeights, Quantized
from appliance.protocol.plan import cdiv
from tests.kernels.states import DEVICE, DTYPE, randn

W8A8 = {"quantizes_input": True}
# The fields of `Quantized`, and whether it has static scales for its input.
FORMATS = {
    "fp8": {"code_type": "fp8", "group": 0, **W8A8},
    "fp8-static": {"code_type": "fp8", "group": 0, "is_static": True, **W8A8},
    "fp8-block": {"code_type": "fp8", "group": 128, "block_rows": 128, **W8A8},
    "fp8-group": {"code_type": "fp8", "group": 96, **W8A8},
    "int8": {"code_type": "int8", "group": 0, **W8A8},
    "int8-static": {"code_type": "int8", "group": 0, "is_static": True, **W8A8},
    "int8-block": {"code_type": "int8", "group": 128, "block_rows": 128, **W8A8},
    "int8-group": {"code_type": "int8", "group": 96, **W8A8},
    "w8a16-fp8": {"code_type": "fp8", "group": 0},
    "w8a16-fp8-block": {"code_type": "fp8", "group": 128, "block_rows": 128},
    "w8a16": {"code_type": "uint8", "group": 128},
    "w8a16-row": {"code_type": "uint8", "group": 0},
    "int4": {"code_type": "uint4", "group": 128},
    "int4-96": {"code_type": "uint4", "group": 96},
    "int4-row": {"code_type": "uint4", "group": 0},
    "mxfp4": {"code_type": "mxfp4", "group": 32},
    "nvfp4": {"code_type": "nvfp4", "group": 16},
}
_TYPICAL_CODES = {"fp8": 50, "int8": 70, "uint8": 100, "uint4": 7, "mxfp4": 3, "nvfp4": 100}


def random_weight(name, out_features, in_features, num_experts=1, dtype=DTYPE, device=DEVICE):
    """Returns a weight whose outputs are about as large as its inputs. "plain" is unquantized."""
    torch.manual_seed(0)
    num_rows = num_experts * out_features
    if name == "plain":
        return torch.randn(num_rows, in_features, dtype=dtype, device=device) / in_features**0.5

    def random_bytes(*shape, high):
        return torch.randint(high, shape, dtype=torch.uint8, device=device)

    fields = dict(FORMATS[name])
    code_type = fields["code_type"]
    codes = random_bytes(num_rows, in_features * code_bits(code_type) // 8, high=256)
    if code_type == "fp8":
        codes = (torch.randn(codes.shape, device=device) * 50).to(FP8).view(torch.uint8)
    num_groups = cdiv(in_features, fields["group"] or in_features)
    block_rows = fields.get("block_rows", 1)
    size = 1 / _TYPICAL_CODES[code_type] / in_features**0.5
    scales = size * (0.25 + torch.rand(cdiv(num_rows, block_rows), num_groups, device=device))
    scales = scales.repeat_interleave(block_rows, dim=0)[:num_rows]
    if code_type.startswith("uint"):
        fields["zeros"] = random_bytes(*scales.shape, high=2 ** code_bits(code_type))
        scales = scales.half()
    elif code_type == "mxfp4":
        scales = (scales.log2().round() + 127).byte()
    elif code_type == "nvfp4":
        fields["row_scales"] = scales[:, :1].clone()
        scales = random_bytes(*scales.shape, high=110)
    if fields.pop("is_static", False):  # Some inputs are beyond these scales' range.
        largest_code = 448 if code_type == "fp8" else 127
        ranges = 2.5 + torch.rand(num_experts, 2, device=device)
        fields["input_scales"] = (ranges / largest_code)[:, 0]
    return Quantized(codes=codes, scales=scales, inputs=in_features, **fields)


def random_experts(name, num_experts, hidden_size, width, *, has_bias=False):
    up_rows = num_experts * 2 * width
    return ExpertWeights(
        count=num_experts,
        width=width,
        up=random_weight(name, 2 * width, hidden_size, num_experts),
        up_bias=randn(up_rows) if has_bias else None,
        down=random_weight(name, hidden_size, width, num_experts),
        down_bias=randn(num_experts * hidden_size) if has_bias else None,
    )


def repacked(kernels, weight, num_experts=1):
    """Returns a copy of a weight, or of a layer's experts, as these kernels take it."""
    if isinstance(weight, ExpertWeights):
        up = repacked(kernels, weight.up, weight.count)
        return replace(weight, up=up, down=repacked(kernels, weight.down, weight.count))
    if not isinstance(weight, Quantized):
        return weight
    tensors = {name: getattr(weight, name) for name in ("codes", "scales", "zeros")}
    copies = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    return kernels.repack(replace(weight, **copies), num_experts)
