"""The kernels in plain torch: the CPU path, and what the CUDA kernels are tested against."""

from appliance.kernels.reference.activation import act_and_mul, scale_both, sigmoid_gate
from appliance.kernels.reference.attention import PagedAttention as attention
from appliance.kernels.reference.drafts import accept_drafts, place_drafts
from appliance.kernels.reference.indexed_attention import MaskedAttention as indexed_attention
from appliance.kernels.reference.inputs import prepare_inputs
from appliance.kernels.reference.linear import linear, logits, norm_linear
from appliance.kernels.reference.lora import add_lora, gated_lora, lora_tile_size
from appliance.kernels.reference.moe import fused_moe, select_experts
from appliance.kernels.reference.norm import add_norm, gated_norm
from appliance.kernels.reference.packed_attention import packed_attention
from appliance.kernels.reference.quantized import quantized_linear, quantized_norm_linear, repack
from appliance.kernels.reference.recurrent import Recurrence as recurrence
from appliance.kernels.reference.rope import rope_and_store_kv
from appliance.kernels.reference.sampling import penalize, sample, softmax_stats

__all__ = [
    "accept_drafts",
    "act_and_mul",
    "add_lora",
    "add_norm",
    "attention",
    "fused_moe",
    "gated_lora",
    "gated_norm",
    "indexed_attention",
    "linear",
    "logits",
    "lora_tile_size",
    "norm_linear",
    "packed_attention",
    "penalize",
    "place_drafts",
    "prepare_inputs",
    "quantized_linear",
    "quantized_norm_linear",
    "recurrence",
    "repack",
    "rope_and_store_kv",
    "sample",
    "scale_both",
    "select_experts",
    "sigmoid_gate",
    "softmax_stats",
]
