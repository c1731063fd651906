"""The kernels for NVIDIA GPUs, in Triton and FlashInfer.

`Kernels` in `interface.py` documents the functions below. None of them waits for the device.
"""

from appliance.kernels.cuda.activation import act_and_mul
from appliance.kernels.cuda.attention import PagedAttention as attention
from appliance.kernels.cuda.drafts import accept_drafts, place_drafts
from appliance.kernels.cuda.indexed.launch import TritonIndexedAttention as indexed_attention
from appliance.kernels.cuda.inputs import prepare_inputs
from appliance.kernels.cuda.linear import linear, logits, norm_linear
from appliance.kernels.cuda.lora import add_lora, gated_lora, lora_tile_size
from appliance.kernels.cuda.moe import fused_moe
from appliance.kernels.cuda.moe_routing import select_experts
from appliance.kernels.cuda.norm import add_norm
from appliance.kernels.cuda.packed_attention import packed_attention
from appliance.kernels.cuda.penalties import penalize
from appliance.kernels.cuda.quantized.linear import quantized_linear, quantized_norm_linear
from appliance.kernels.cuda.quantized.repack import repack
from appliance.kernels.cuda.recurrent.gated_norm import gated_norm
from appliance.kernels.cuda.recurrent.launch import TritonRecurrence as recurrence
from appliance.kernels.cuda.rope import rope_and_store_kv
from appliance.kernels.cuda.sampling import sample
from appliance.kernels.cuda.scaling import scale_both
from appliance.kernels.cuda.sigmoid_gate import sigmoid_gate
from appliance.kernels.cuda.softmax_stats import softmax_stats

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
