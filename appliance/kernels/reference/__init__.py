"""The kernels in plain torch: the CPU path, and the standard that the CUDA ones are tested by."""

from appliance.kernels.reference.attention import PagedAttention as attention
from appliance.kernels.reference.inputs import prepare
from appliance.kernels.reference.layers import (
    add_norm,
    gated,
    linear,
    logits,
    norm_linear,
    rotate_store,
)
from appliance.kernels.reference.lora import add_lora, gated_lora, lora_tile_size
from appliance.kernels.reference.mixtures import experts, route
from appliance.kernels.reference.quantized import quantized_linear
from appliance.kernels.reference.sampling import sample

__all__ = [
    "add_lora",
    "add_norm",
    "attention",
    "experts",
    "gated",
    "gated_lora",
    "linear",
    "logits",
    "lora_tile_size",
    "norm_linear",
    "prepare",
    "quantized_linear",
    "rotate_store",
    "route",
    "sample",
]
