"""The kernels for NVIDIA GPUs, in Triton and FlashInfer. None of them waits for the device."""

from appliance.kernels.cuda.attention import PagedAttention as attention
from appliance.kernels.cuda.inputs import prepare
from appliance.kernels.cuda.layers import add_norm, gated, rotate_store
from appliance.kernels.cuda.lora import add_lora, gated_lora, lora_tile_size
from appliance.kernels.cuda.mixtures import experts
from appliance.kernels.cuda.products import linear, logits, norm_linear
from appliance.kernels.cuda.quantized import quantized_linear
from appliance.kernels.cuda.routing import route
from appliance.kernels.cuda.sampling import sample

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
