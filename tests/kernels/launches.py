"""Calls that make the CUDA kernels choose each of their tunings, at the sizes of real models.

They run on the meta device, with a Triton that only compiles.
"""

from dataclasses import fields
from functools import partial
from itertools import product

import torch

from appliance.config.model import Activation, AttentionSpec, MLASpec, MoESpec
from appliance.kernels import cuda
from appliance.kernels.cuda import batch_invariant as invariant
from appliance.kernels.cuda.flashinfer_prefill import gather
from appliance.kernels.cuda.linear import _tiling
from appliance.kernels.cuda.paged_attention import Sharing, TritonAttention
from appliance.kernels.cuda.staging import stage_weights
from appliance.kernels.interface import (
    FP8,
    Batch,
    ExpertWeights,
    Lora,
    Norm,
    Quantized,
    Rotary,
    Slots,
)
from appliance.protocol.plan import PAGE_SIZE

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = {"bf16": BF16, "fp16": FP16}
FP8_DTYPES = {"e4m3": FP8, "e5m2": torch.float8_e5m2}
FP8_CAPABILITY = 89  # The engine refuses FP8 below it.
ROWS = 512
# Each is a spec and a window.
ATTENTIONS = {
    "64": (AttentionSpec(32, 8, 64), 0),  # Llama 3.2 1B
    "64-sinks": (AttentionSpec(64, 8, 64, has_sinks=True), 128),  # gpt-oss
    "96": (AttentionSpec(32, 32, 96), 0),  # Phi-3
    "128": (AttentionSpec(128, 8, 128), 0),  # Llama 3.1 405B
    "256": (AttentionSpec(16, 8, 256), 0),  # Gemma 3
    "256-capped": (AttentionSpec(16, 8, 256, softcap=50.0), 4096),  # Gemma 2
    "mla": (AttentionSpec(128, 1, 576, mla=MLASpec(512, 1536, 128, 128)), 0),  # DeepSeek-V3
    "mla-256": (AttentionSpec(32, 1, 320, mla=MLASpec(256, 1024, 64, 128)), 0),
}
WIDEST_ATTENTIONS = "128", "256", "mla"  # Of each set of tunings.
# Each is bits, the columns that share a scale, and the type of the scales.
QUANTIZATIONS = {
    "fp8": (8, 128, FP32),
    "int4": (4, 128, FP16),
    "int4-64": (4, 64, FP16),
    "mxfp4": (4, 32, BF16),
}


def cases(capability):
    """The name and the call of each case that the engine allows on such a GPU."""
    has_fp8 = capability >= FP8_CAPABILITY
    forms = [form for form in QUANTIZATIONS if has_fp8 or form != "fp8"]
    for shape in ATTENTIONS:
        pairs = [("bf16", "bf16"), ("bf16", "e4m3")]
        if shape in WIDEST_ATTENTIONS:
            pairs.append(("fp16", "fp16"))
        if shape == "128":  # These differ from the others only in their conversions.
            pairs += [("fp16", "e4m3"), ("bf16", "e5m2"), ("fp16", "e5m2")]
        for dtype, kv_dtype in pairs:
            if has_fp8 or kv_dtype not in FP8_DTYPES:
                yield from attention_cases(shape, dtype, kv_dtype)
    for name, dtype in DTYPES.items():
        yield f"norms {name}", partial(norms, dtype)
        yield f"gemv {name}", partial(gemv, dtype)
        yield f"gather {name}", partial(gather_kv, dtype)
        yield f"stash {name}", partial(stash_weights, dtype)
        for tokens in 64, 8192:
            yield f"lora {name} {tokens}", partial(lora, dtype, tokens)
        for form, rows in product(forms, (16, 64, 65)):
            yield f"quantized {form} {name} {rows}", partial(quantized_gemm, form, dtype, rows)
        for tokens in 1, 64, 2048, 8192:
            yield f"moe plain {name} {tokens}", partial(moe, cuda, "plain", dtype, tokens)
        for form, tokens in product(forms, (1, 64, 8192) if dtype == BF16 else (8192,)):
            yield f"moe {form} {name} {tokens}", partial(moe, cuda, form, dtype, tokens)
        yield from gemm_cases(name, dtype)
        if capability == 90:  # The engine refuses deterministic inference on other GPUs.
            yield from deterministic_cases(name, dtype)
    yield "prepare", prepare
    yield "route", route
    yield "sample", sample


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


def gemm_cases(name, dtype):
    """One case for each tiling that the target can choose."""
    seen = set()
    sizes = (3, 64, 65, 128, 8192), (2048, 4096, 8192, 57_344), (3072, 16_384), (False, True)
    for rows, outputs, inputs, is_gated in product(*sizes):
        x = torch.empty(rows, inputs, dtype=dtype, device="meta")
        tiling = _tiling(x, x.new_empty(outputs, inputs), is_gated)
        if tiling and (key := (tiling, is_gated, rows < tiling.rows)) not in seen:
            seen.add(key)
            call = partial(gemm, cuda, dtype, rows, outputs, inputs, is_gated)
            yield f"gemm {name} {rows}x{outputs}x{inputs} {'gated' if is_gated else 'plain'}", call


def deterministic_cases(name, dtype):
    kernels = invariant.batch_invariant_kernels()
    for rows, outputs, is_gated in product((3, 64, 65, 128), (8192, 57_344), (False, True)):
        call = partial(gemm, kernels, dtype, rows, outputs, 8192, is_gated)
        yield f"deterministic {name} {rows}x{outputs} {'gated' if is_gated else 'plain'}", call
    for rows in 3, 512:
        yield f"deterministic {name} logits {rows}", partial(logits, kernels, dtype, rows)
    for tokens in 1, 8192:
        yield f"deterministic {name} moe {tokens}", partial(moe, kernels, "plain", dtype, tokens)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32)


def new_slots():
    floats = "temperature", "top_p", "min_p"
    return Slots(
        **{
            field.name: torch.empty(ROWS, 1024) if field.name in floats else integers(ROWS, 1024)
            for field in fields(Slots)
        }
    )


def new_batch(spec=ATTENTIONS["128"][0], dtype=BF16):
    queries = torch.empty(ROWS, spec.num_heads, spec.head_dim, dtype=dtype)
    attended = torch.empty(ROWS, spec.num_heads, spec.value_dim, dtype=dtype)
    return Batch(*(integers(ROWS) for _ in range(6)), queries, attended)


def new_weight(form, outputs, inputs, dtype):
    if form == "plain":
        return torch.empty(outputs, inputs, dtype=dtype)
    bits, group, scale_dtype = QUANTIZATIONS[form]
    codes = torch.empty(outputs, inputs * bits // 8, dtype=torch.uint8)
    scales = torch.empty(outputs, inputs // group, dtype=scale_dtype)
    zeros = torch.empty_like(scales, dtype=torch.uint8) if form.startswith("int4") else None
    return Quantized(codes, scales, zeros, None, inputs, group)


def attention(spec, window, dtype, kv_dtype, mode):
    batch = new_batch(spec, dtype)
    pages = 2**20 if mode == "huge" else 64  # A huge pool needs offsets of 64 bits.
    kv = torch.empty(
        spec.kv_parts, pages, PAGE_SIZE, spec.num_kv_heads, spec.head_dim, dtype=kv_dtype
    )
    sinks = torch.empty(spec.num_heads, dtype=dtype) if spec.has_sinks else None
    kernel, tiles = TritonAttention(new_slots(), batch, spec, window), integers(4, 3)
    match mode:
        case "decode":  # One row is split along its length.
            kernel.short(1, kv, sinks)
        case "prefill":
            kernel.long(tiles, kv, sinks)
        case "shared":
            kernel.short(64, kv, sinks, Sharing(integers(ROWS), integers(ROWS), tiles))
        case "mixed":
            kernel.short(1, kv, sinks, limit=integers(4), long_tiles=tiles)
        case "huge":
            kernel.short(ROWS, kv, sinks, long_tiles=tiles)
        case "store":
            width = (spec.num_heads + spec.kv_parts * spec.num_kv_heads) * spec.head_dim
            norm = Norm(torch.empty(spec.head_dim, dtype=dtype), 1e-6)
            if spec.mla:
                rotary = Rotary(torch.empty(4096, 64), is_interleaved=True)
            else:
                rotary = Rotary(torch.empty(4096, spec.head_dim), (norm, norm))
            cuda.rope_and_store_kv(torch.empty(ROWS, width, dtype=dtype), rotary, batch, kv)


def norms(dtype):
    x = torch.empty(64, 16_384, dtype=dtype)
    cuda.add_norm(x, x, Norm(x[0], 1e-5), 1.0)
    cuda.add_norm(x, None, Norm(x[0], 1e-5, x[0]), 1.0)
    for activation in Activation(), Activation("gelu"), Activation("clamped", 1.702, 7.0):
        cuda.act_and_mul(x, activation)


def gemv(dtype):
    for outputs, inputs in (2048, 1024), (28_672, 4096), (106_496, 16_384):
        gemm(cuda, dtype, 2, outputs, inputs, is_gated=True)
    logits(cuda, dtype, 1)


def gemm(kernels, dtype, rows, outputs, inputs, is_gated):
    x, weight = torch.empty(rows, inputs, dtype=dtype), torch.empty(outputs, inputs, dtype=dtype)
    bias, activation = x.new_empty(outputs), Activation() if is_gated else None
    kernels.norm_linear(x, x, Norm(x[0], 1e-5), 1.0, weight, bias, activation)


def logits(kernels, dtype, rows):
    kernels.logits(torch.empty(rows, 8192, dtype=dtype), torch.empty(262_144, 8192, dtype=dtype))


def quantized_gemm(form, dtype, rows):
    x = torch.empty(rows, 8192, dtype=dtype)
    cuda.quantized_linear(x, new_weight(form, 57_344, 8192, dtype), x.new_empty(57_344))


def moe(kernels, form, dtype, tokens):
    """DeepSeek-V3's experts, or for MXFP4 gpt-oss's."""
    is_gpt_oss = form == "mxfp4"
    count, chosen, hidden, width = (128, 4, 2880, 2880) if is_gpt_oss else (256, 8, 7168, 2048)
    x, parts = torch.empty(tokens, hidden, dtype=dtype), []
    for outputs, inputs in (count * 2 * width, hidden), (count * hidden, width):
        parts.append(new_weight(form, outputs, inputs, dtype))
        parts.append(x.new_empty(outputs) if is_gpt_oss else None)
    kernels.fused_moe(
        x,
        torch.empty(tokens, chosen, dtype=torch.int64),
        torch.empty(tokens, chosen),
        ExpertWeights(count, width, *parts),
        Activation("clamped", 1.702, 7.0) if is_gpt_oss else Activation(),
        None if is_gpt_oss else x,
    )


def lora(dtype, tokens):
    x, table = torch.empty(tokens, 8192, dtype=dtype), torch.empty(8, 562, 2, dtype=torch.int64)
    tile_size = cuda.lora_tile_size(tokens)
    adapters = Lora(x.new_empty(2**20), table, 256, integers(tokens), integers(64, 3), tile_size)
    cuda.add_lora(x.new_empty(tokens, 10_240), x, adapters, 1, (8192, 1024, 1024), 8192)
    cuda.add_lora(x, integers(tokens), adapters, 1, (8192,), 128_256)  # The embedding.
    cuda.add_lora(torch.empty(tokens, 128_256), x, adapters, 1, (128_256,), 8192)  # The head.
    cuda.gated_lora(x.new_empty(tokens, 57_344), x, adapters, 1, Activation())


def gather_kv(dtype):
    kv = torch.empty(2, 64, PAGE_SIZE, 8, 256, dtype=dtype)
    gather(kv, integers(PAGE_SIZE), *kv[:, 0])


def stash_weights(dtype):
    with torch.device("cpu"):  # It reads its results.
        pool = torch.zeros(4, 16_384, dtype=dtype)
        stage_weights([pool], pool, torch.arange(4))


def prepare():
    cuda.prepare_inputs(integers(2 * ROWS + 1), ROWS, new_slots(), new_batch())


def route():
    grouped = MoESpec(256, 8, 2048, has_correction_bias=True, num_groups=8, top_k_groups=4)
    cuda.select_experts(torch.empty(64, 256), torch.empty(256), grouped)
    cuda.select_experts(torch.empty(64, 512), None, MoESpec(512, 10, 512))


def sample():
    cuda.sample(torch.empty(2, 262_144), new_slots(), new_batch())
