"""The kernels for NVIDIA GPUs, in Triton and FlashInfer. None of them waits for the device."""

from appliance.kernels.cuda.attention import PagedAttention as attention
from appliance.kernels.cuda.inputs import prepare_inputs
from appliance.kernels.cuda.layers import act_and_mul, add_norm, rope_and_store_kv
from appliance.kernels.cuda.linear import linear, logits, norm_linear
from appliance.kernels.cuda.lora import add_lora, gated_lora, lora_tile_size
from appliance.kernels.cuda.moe import fused_moe
from appliance.kernels.cuda.moe_routing import select_experts
from appliance.kernels.cuda.quantized import quantized_linear
from appliance.kernels.cuda.sampling import sample

__all__ = [
    "act_and_mul",
    "add_lora",
    "add_norm",
    "attention",
    "fused_moe",
    "gated_lora",
    "linear",
    "logits",
    "lora_tile_size",
    "norm_linear",
    "prepare_inputs",
    "quantized_linear",
    "rope_and_store_kv",
    "sample",
    "select_experts",
]
