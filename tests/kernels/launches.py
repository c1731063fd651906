"""Calls that make the CUDA kernels choose each of their tunings, at the sizes of real models.

They run on the meta device, with a Triton that only compiles.
"""

from dataclasses import fields
from functools import partial
from itertools import product

import torch

from appliance.config.cache_groups import RecurrentStateSpec, StateLimits
from appliance.config.model import Activation, AttentionSpec, IndexerSpec, MLASpec, MoESpec
from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, ScanShape, ShortConvSpec
from appliance.kernels import cuda
from appliance.kernels.buffers import PagedBatch
from appliance.kernels.cuda import batch_invariant
from appliance.kernels.cuda.hopper_prefill import HopperPrefill, suits_hopper_prefill
from appliance.kernels.cuda.linear import choose_gemm_config
from appliance.kernels.cuda.staging import stage_weights
from appliance.kernels.cuda.triton_attention import SharedPrefixes, TritonAttention
from appliance.kernels.device_profile import H100
from appliance.kernels.interface import (
    FP8,
    Batch,
    ExpertWeights,
    IndexCache,
    KVQuantization,
    Lora,
    Norm,
    Rotary,
    SharedOutput,
    Slots,
)
from appliance.kernels.recurrent import Columns, ScanInputs, ScanWeights
from appliance.protocol.plan import PAGE_SIZE, Plan
from appliance.runner.recurrent_states import RecurrentStates
from tests.kernels.weights import random_weight

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = {"bf16": BF16, "fp16": FP16}
FP8_DTYPES = {"e4m3": FP8, "e5m2": torch.float8_e5m2}
FP8_CAPABILITY = 89  # Below it, FP8 weights run weight-only, and an FP8 KV cache is refused.
MAX_ROWS = 512
# Each is a spec and a window.
ATTENTIONS = {
    "64": (AttentionSpec(32, 8, 64), 0),  # Llama 3.2 1B
    "64-sinks": (AttentionSpec(64, 8, 64, has_sinks=True), 128),  # gpt-oss
    "96": (AttentionSpec(32, 32, 96), 0),  # Phi-3
    "128": (AttentionSpec(128, 8, 128), 0),  # Llama 3.1 405B
    "256": (AttentionSpec(16, 8, 256), 0),  # Gemma 3
    "256-capped": (AttentionSpec(16, 8, 256, softcap=50.0), 4096),  # Gemma 2
    "256-images": (AttentionSpec(16, 8, 256, max_image_tokens=1120), 1024),  # Gemma 4
    "512": (AttentionSpec(32, 4, 512, norms_values=True, keys_are_values=True), 0),  # Gemma 4
    "mla": (AttentionSpec(128, 1, 576, mla=MLASpec(512, 1536, 128, 128)), 0),  # DeepSeek-V3
    "mla-256": (AttentionSpec(32, 1, 320, mla=MLASpec(256, 1024, 64, 128)), 0),
}
RECURRENT = {
    "conv": ShortConvSpec(conv_channels=2048, conv_width=7),  # LFM3
    "delta": GatedDeltaSpec(scan=ScanShape(32, 16, 128, 128), conv_width=4),  # Qwen3.5-9B
    "mamba": Mamba2Spec(scan=ScanShape(128, 8, 128, 64), conv_width=4),  # Nemotron 3 Super
    "mamba-256": Mamba2Spec(scan=ScanShape(128, 1, 256, 64), conv_width=4),
}
WIDEST_ATTENTIONS = "128", "256", "512", "mla"  # Of each set of tunings.
# A step's tokens, with which dense layers and routed experts take each of their tiles.
QUANTIZED_ROWS = 1, 8, 16, 32, 64, 128, 256, 8192
MOE_TOKENS = 1, 16, 64, 256, 512, 2048, 8192
TUNED_FORMATS = "fp8", "fp8-block", "int4", "w8a16-fp8"  # The others share their tiles.
OTHER_FORMATS = "int8-static", "int8-group", "w8a16", "mxfp4", "nvfp4"


def cases(capability):
    """Yields the name and the call of each case that the engine allows on such a GPU."""
    has_fp8 = capability >= FP8_CAPABILITY
    formats = [*TUNED_FORMATS, *OTHER_FORMATS]
    if not has_fp8:
        formats = [name for name in formats if not name.startswith("fp8")]
    for shape in ATTENTIONS:
        for dtype, kv_dtype in attention_dtypes(shape):
            if has_fp8 or kv_dtype not in FP8_DTYPES:
                yield from attention_cases(shape, dtype, kv_dtype)
    for name, dtype in DTYPES.items():
        yield f"norms {name}", partial(norms, dtype)
        yield f"packed_attention {name}", partial(packed_attention, dtype)
        yield f"gemv {name}", partial(gemv, dtype)
        yield f"staging {name}", partial(staging, dtype)
        for num_tokens in 64, 8192:
            yield f"lora {name} {num_tokens}", partial(lora, dtype, num_tokens)
        for shape, spec in RECURRENT.items():
            yield f"recurrent {shape} {name}", partial(recurrent, spec, dtype)
        yield f"indexed {name} plain", partial(indexed_attention, dtype, dtype)
        if has_fp8:
            yield f"indexed {name} e4m3", partial(indexed_attention, dtype, torch.float8_e4m3fn)
        yield from quantized_cases(name, dtype, formats)
        yield from moe_cases(name, dtype, formats)
        yield from gemm_cases(name, dtype)
        if capability == 90:
            for num_rows, out_features, is_gated in product((2, 16, 32), (4096, 28_672), (0, 1)):
                call = partial(gemm, cuda, dtype, num_rows, out_features, 4096, is_gated)
                yield f"small gemm {name} {num_rows}x{out_features} {is_gated}", call
        if capability == 90:  # The engine refuses deterministic inference on other GPUs.
            yield from deterministic_cases(name, dtype)
    yield "staging int16", partial(staging, torch.int16)
    yield "prepare_inputs", prepare_inputs
    yield "drafts", drafts
    yield "select_experts", select_experts
    yield "sample", sample


def attention_dtypes(shape):
    """Returns the names of the model's and the KV cache's dtypes to compile a shape for."""
    pairs = [("bf16", "bf16"), ("bf16", "e4m3")]
    if shape in WIDEST_ATTENTIONS:
        pairs.append(("fp16", "fp16"))
    if shape == "128":  # These differ from the others only in their conversions.
        pairs += [("fp16", "e4m3"), ("bf16", "e5m2"), ("fp16", "e5m2")]
    return pairs


def attention_cases(shape, dtype, kv_dtype):
    spec, window = ATTENTIONS[shape]
    modes = ["decode", "prefill", "store"]
    if not (window or spec.mla):
        modes.append("shared")
    if kv_dtype == "bf16" and shape in WIDEST_ATTENTIONS:
        modes += ["mixed", "huge"]
    dtypes = DTYPES[dtype], (DTYPES | FP8_DTYPES)[kv_dtype]
    for mode in modes:
        name = f"attention {shape} {dtype} {kv_dtype} {mode}"
        yield name, partial(attention, spec, window, *dtypes, mode)


def quantized_cases(name, dtype, formats):
    for weight_format in formats:
        is_tuned = weight_format in TUNED_FORMATS and dtype == BF16
        for num_rows in QUANTIZED_ROWS if is_tuned else (1, 256):
            call = partial(quantized_gemm, weight_format, dtype, num_rows)
            yield f"quantized {weight_format} {name} {num_rows}", call


def moe_cases(name, dtype, formats):
    tuned = ["plain", "fp8-block", "mxfp4"] if dtype == BF16 else ["plain"]
    for weight_format in "plain", *formats:
        for num_tokens in MOE_TOKENS if weight_format in tuned else (8192,):
            call = partial(moe, cuda, weight_format, dtype, num_tokens)
            yield f"moe {weight_format} {name} {num_tokens}", call


def gemm_cases(name, dtype):
    """Yields one case for each GEMM config that the target can choose."""
    seen = set()
    sizes = (
        (3, 33, 64, 65, 128, 8192),
        (2048, 4096, 8192, 24_576, 57_344),
        (3072, 16_384),
        (False, True),
    )
    for num_rows, out_features, in_features, is_gated in product(*sizes):
        x = torch.empty(num_rows, in_features, dtype=dtype, device="meta")
        weight = x.new_empty(out_features, in_features)
        config = choose_gemm_config(x, weight, H100, is_gated=is_gated)
        if not config:
            continue
        key = (config, is_gated, num_rows < config.block_m)
        if key not in seen:
            seen.add(key)
            call = partial(gemm, cuda, dtype, num_rows, out_features, in_features, is_gated)
            kind = "gated" if is_gated else "plain"
            yield f"gemm {name} {num_rows}x{out_features}x{in_features} {kind}", call


def deterministic_cases(name, dtype):
    kernels = batch_invariant.batch_invariant_kernels()
    for num_rows, out_features, is_gated in product(
        (3, 64, 65, 128), (8192, 57_344), (False, True)
    ):
        call = partial(gemm, kernels, dtype, num_rows, out_features, 8192, is_gated)
        kind = "gated" if is_gated else "plain"
        yield f"deterministic {name} {num_rows}x{out_features} {kind}", call
    for num_rows in 3, 512:
        yield f"deterministic {name} logits {num_rows}", partial(logits, kernels, dtype, num_rows)
    for num_tokens in 1, 8192:
        yield (
            f"deterministic {name} moe {num_tokens}",
            partial(moe, kernels, "plain", dtype, num_tokens),
        )


def empty_int32(*shape):
    return torch.empty(shape, dtype=torch.int32)


def new_slots():
    tensors = {field.name: empty_int32(MAX_ROWS, 1024) for field in fields(Slots)}
    penalties = [name for name in tensors if name.endswith("penalty")]
    for name in "temperature", "top_p", "min_p", *penalties:
        tensors[name] = torch.empty(MAX_ROWS, 1024)
    return Slots(**tensors)


def new_batch(spec=ATTENTIONS["128"][0], dtype=BF16):
    queries = torch.empty(MAX_ROWS, spec.num_heads, spec.head_dim, dtype=dtype)
    attended = torch.empty(MAX_ROWS, spec.num_heads, spec.value_dim, dtype=dtype)
    return Batch(
        *(empty_int32(MAX_ROWS) for _ in range(6)),
        queries=queries,
        attended=attended,
        lookahead=empty_int32(MAX_ROWS) if spec.max_image_tokens else None,
    )


def new_weight(weight_format, out_features, in_features, dtype, num_experts=1):
    weight = random_weight(weight_format, out_features, in_features, num_experts, dtype, "meta")
    return weight if weight_format == "plain" else cuda.repack(weight, num_experts)


def attention(spec, window, dtype, kv_dtype, mode):
    batch = new_batch(spec, dtype)
    pages = 2**20 if mode == "huge" else 64  # A huge pool needs offsets of 64 bits.
    kv = torch.empty(
        spec.kv_parts, pages, PAGE_SIZE, spec.num_kv_heads, spec.head_dim, dtype=kv_dtype
    )
    sinks = torch.empty(spec.num_heads, dtype=dtype) if spec.has_sinks else None
    hopper_prefill = None
    if suits_hopper_prefill(spec, window, kv_dtype):
        hopper_prefill = HopperPrefill(new_slots(), batch, spec)
    triton_attention = TritonAttention(new_slots(), batch, spec, window, hopper_prefill)
    tiles = empty_int32(4, 3)
    match mode:
        case "decode":  # One row's KV is split.
            triton_attention.decode(1, kv, sinks)
        case "prefill":
            for num_splits in 1, 4:
                triton_attention.prefill(tiles, kv, sinks, num_splits=num_splits)
        case "shared":
            prefixes = SharedPrefixes(empty_int32(MAX_ROWS), empty_int32(MAX_ROWS), tiles)
            triton_attention.decode(64, kv, sinks, shared_prefixes=prefixes)
        case "mixed":
            mixed = {"num_decode_rows": empty_int32(4), "prefill_tiles": tiles}
            for num_splits in 1, 4:
                triton_attention.decode(1, kv, sinks, num_prefill_splits=num_splits, **mixed)
        case "huge":
            triton_attention.decode(MAX_ROWS, kv, sinks, prefill_tiles=tiles)
        case "store":
            num_parts = 1 if spec.keys_are_values else spec.kv_parts
            width = (spec.num_heads + num_parts * spec.num_kv_heads) * spec.head_dim
            norm = Norm(torch.empty(spec.head_dim, dtype=dtype), 1e-6)
            if spec.mla:
                rotary = Rotary(torch.empty(4096, 64), is_interleaved=True)
            else:
                rotary = Rotary(
                    torch.empty(4096, spec.head_dim),
                    (norm, norm),
                    norms_values=spec.norms_values,
                    keys_are_values=spec.keys_are_values,
                )
            quantization = None
            if kv_dtype != dtype:
                quantization = KVQuantization(
                    scales=torch.empty(2, spec.num_kv_heads),
                    limit=464.0,
                    num_clipped=torch.empty(1, dtype=torch.int64),
                )
            qkv = torch.empty(MAX_ROWS, width, dtype=dtype)
            cuda.rope_and_store_kv(qkv, rotary, batch, kv, quantization)


def recurrent(spec, dtype):
    """Launches a mixed step with drafts, and a decode step without."""
    for max_drafts in 3, 0:
        group = RecurrentStateSpec(
            layers=(0,), mixer=spec, max_drafts=max_drafts, limits=StateLimits()
        )
        states = RecurrentStates(group, cuda, PagedBatch(new_slots(), new_batch(), 64), range(1))
        states.plan(Plan(), 0, is_mixed=bool(max_drafts))
        x = torch.empty(64, spec.conv_channels, dtype=dtype)
        weight = x.new_empty(spec.conv_channels, 1, spec.conv_width)
        columns = None if max_drafts else Columns(empty_int32(spec.conv_channels), 128)
        states.recurrence.conv(x, weight, x[0], states.layer_states[0], columns)
        if not spec.scan:
            continue
        is_mamba = isinstance(spec, Mamba2Spec)
        by_head = torch.empty(spec.scan.num_heads)
        weights = ScanWeights(by_head, by_head, by_head if is_mamba else None)
        out = states.recurrence.scan(ScanInputs(x, x, x), weights, states.layer_states[0])
        group_size = out.shape[1] // spec.scan.num_key_heads if is_mamba else spec.scan.value_dim
        gating = "silu, then norm" if is_mamba else "norm, then silu"
        cuda.gated_norm(out, x, Norm(x[0], 1e-5), group_size, gating=gating)


def indexed_attention(dtype, kv_dtype):
    indexer = IndexerSpec(num_heads=16, head_dim=256, block_size=4, num_blocks=512)
    spec = AttentionSpec(16, 2, 256, indexer=indexer)
    kernel = cuda.indexed_attention(new_slots(), new_batch(spec, dtype), spec)
    kernel.plan(8, [], [], [], [])
    keys = torch.empty(64, 16, 256, dtype=dtype)
    kernel.run(torch.empty(2, 64, 16, 2, 256, dtype=kv_dtype), IndexCache(keys, keys))


def packed_attention(dtype):
    bounds = empty_int32(MAX_ROWS)
    for head_dim in 64, 128, 256:
        heads = torch.empty(MAX_ROWS, 4, head_dim, dtype=dtype)
        spec = AttentionSpec(4, 4, head_dim, window=65)
        cuda.packed_attention(heads, heads, heads, bounds, bounds, spec)


def norms(dtype):
    x = torch.empty(64, 16_384, dtype=dtype)
    cuda.add_norm(x, x, Norm(x[0], 1e-5), 1.0)
    cuda.add_norm(x, None, Norm(x[0], 1e-5, x[0]), 1.0)
    for activation in Activation(), Activation("gelu"), Activation("clamped", 1.702, 7.0):
        cuda.act_and_mul(x, activation)
    cuda.scale_both(x, x, x[0, :1])
    cuda.sigmoid_gate(x.view(64, -1, 256), x.view(64, -1, 256))


def gemv(dtype):
    for out_features, in_features in (2048, 1024), (28_672, 4096), (106_496, 16_384):
        gemm(cuda, dtype, 2 if in_features < 4096 else 1, out_features, in_features, is_gated=True)
    logits(cuda, dtype, 1)


def gemm(kernels, dtype, num_rows, out_features, in_features, is_gated):
    x = torch.empty(num_rows, in_features, dtype=dtype)
    weight = torch.empty(out_features, in_features, dtype=dtype)
    bias = x.new_empty(out_features)
    activation = Activation() if is_gated else None
    kernels.norm_linear(x, x, Norm(x[0], 1e-5), 1.0, weight, bias, activation)


def logits(kernels, dtype, num_rows):
    kernels.logits(
        torch.empty(num_rows, 8192, dtype=dtype), torch.empty(262_144, 8192, dtype=dtype)
    )


def quantized_gemm(weight_format, dtype, num_rows):
    x = torch.empty(num_rows, 8192, dtype=dtype)
    weight = new_weight(weight_format, 4096, 8192, dtype)
    bias = x.new_empty(4096)
    cuda.quantized_norm_linear(x, x, Norm(x[0], 1e-5), 1.0, weight, bias, Activation())


def moe(kernels, weight_format, dtype, num_tokens):
    """Launches DeepSeek-V3's experts, or for MXFP4 gpt-oss's."""
    is_gpt_oss = weight_format == "mxfp4"
    num_experts, top_k = (128, 4) if is_gpt_oss else (256, 8)
    hidden_size, width = (2880, 2880) if is_gpt_oss else (7168, 2048)
    x = torch.empty(num_tokens, hidden_size, dtype=dtype)
    weights = ExpertWeights(
        count=num_experts,
        width=width,
        up=new_weight(weight_format, 2 * width, hidden_size, dtype, num_experts),
        up_bias=x.new_empty(num_experts * 2 * width) if is_gpt_oss else None,
        down=new_weight(weight_format, hidden_size, width, dtype, num_experts),
        down_bias=x.new_empty(num_experts * hidden_size) if is_gpt_oss else None,
    )
    kernels.fused_moe(
        x,
        torch.empty(num_tokens, top_k, dtype=torch.int64),
        torch.empty(num_tokens, top_k),
        weights,
        Activation("clamped", 1.702, 7.0) if is_gpt_oss else Activation(),
        None if is_gpt_oss else SharedOutput(x, x[:1]),
    )


def lora(dtype, num_tokens):
    x = torch.empty(num_tokens, 8192, dtype=dtype)
    adapters = Lora(
        arena=x.new_empty(2**20),
        table=torch.empty(8, 562, 2, dtype=torch.int64),
        max_rank=256,
        order=empty_int32(num_tokens),
        tiles=empty_int32(64, 3),
        tile_size=cuda.lora_tile_size(num_tokens),
    )
    cuda.add_lora(x.new_empty(num_tokens, 10_240), x, adapters, 1, (8192, 1024, 1024), 8192)
    cuda.add_lora(x, empty_int32(num_tokens), adapters, 1, (8192,), 128_256)  # The embedding.
    cuda.add_lora(torch.empty(num_tokens, 128_256), x, adapters, 1, (128_256,), 8192)  # The head.
    cuda.gated_lora(x.new_empty(num_tokens, 57_344), x, adapters, 1, Activation())


def staging(dtype):
    with torch.device("cpu"):  # The launcher reads its results.
        pool = torch.zeros(4, 16_384, dtype=dtype)
        stage_weights([pool], pool, torch.arange(4))


def prepare_inputs():
    cuda.prepare_inputs(empty_int32(2 * MAX_ROWS + 1), MAX_ROWS, new_slots(), new_batch())


def drafts():
    table = empty_int32(8, 5)
    cuda.place_drafts(table, new_slots(), new_batch())
    cuda.accept_drafts(table, empty_int32(MAX_ROWS), new_slots(), new_batch())


def select_experts():
    grouped = MoESpec(256, 8, 2048, has_correction_bias=True, num_groups=8, top_k_groups=4)
    cuda.select_experts(torch.empty(64, 256), torch.empty(256), grouped)
    cuda.select_experts(torch.empty(64, 512), None, MoESpec(512, 10, 512), torch.empty(512))


def sample():
    logits = torch.empty(2, 262_144)
    cuda.penalize(logits, new_slots(), new_batch())
    cuda.sample(logits, new_slots(), new_batch())
    cuda.softmax_stats(logits, torch.empty(2, 1, dtype=torch.int64), torch.empty(2, 1), 262_100)
