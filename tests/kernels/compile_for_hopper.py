"""Compiles each Triton kernel for sm_90 with no GPU, and prints its name."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from appliance.config.model import Activation, ExpertsSpec, LatentSpec
from appliance.kernels import cuda
from appliance.kernels.cuda import invariant
from appliance.kernels.cuda.paged import Sharing, TritonAttention
from appliance.kernels.cuda.prompts import gather
from appliance.kernels.cuda.stash import stash
from appliance.kernels.interface import FP8, Norm, Rotary
from tests.kernels.states import State, noise, random_experts, random_lora, random_quantized

launch = triton.JITFunction.run


def compile_only(kernel, *args, **options):
    compiled = launch(kernel, *args, **options | {"warmup": True})
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 227 << 10
    print(kernel.__name__)


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
state = State([(40, 1)] * 64, (32, 8, 128), dtype=torch.bfloat16)
x, norm = noise(64, 6144, dtype=torch.bfloat16), noise(128, dtype=torch.bfloat16)
state.prepare(cuda)
cuda.add_norm(x, x, Norm(x[0], 1e-5), 1.0)
cuda.add_norm(x, None, Norm(x[0], 1e-5, x[0]), 1.0)
cuda.gated(x, Activation("gelu"))
for norms in None, (Norm(norm, 1e-6), Norm(norm, 1e-6)):
    cuda.rotate_store(x, Rotary(x.float(), norms, not norms), state.batch, state.kv)
plain = TritonAttention(state.slots, state.batch, state.spec, 0)
for rows in 1, 64:
    plain.short(rows, state.kv, None)
plain.short(64, state.kv, None, Sharing(state.layout, state.layout, state.layout[None]))
cuda.norm_linear(x[:1], x[:1], Norm(x[0], 1e-5), 1.0, x, x[0], Activation())
invariant.linear(x, x, None)
invariant.linear(x[:3], x, None, activation=Activation())
cuda.norm_linear(
    *x.new_empty(2, 1024, 6144), Norm(x[0], 1e-5), 1.0, x.new_empty(6144, 6144), None, Activation()
)
gather(state.kv, state.layout, *state.kv[:, 0])
stash([x], x, state.layout.long())
cuda.route(x.float(), x.float(), ExpertsSpec(256, 8, 1, is_corrected=True, groups=8, kept_groups=4))
for shape, options, window in [
    ((16, 1, 576), {"latent": LatentSpec(512, 0, 128, 128)}, 0),
    ((16, 8, 256), {"cap": 50.0, "sinks": True}, 128),
]:
    other = State([(40, 1)], shape, dtype=x.dtype, **options)
    attention = TritonAttention(other.slots, other.batch, other.spec, window)
    attention.short(1, other.kv, other.sinks)
    attention.long(other.layout[None], other.kv, other.sinks)
for form, tokens, activation in (
    ("plain", 64, Activation()),
    ("mxfp4", 1, Activation("clamped", 1.7, 7.0)),
):
    shares, chosen = x[:tokens, :4].float().topk(2)
    cuda.experts(
        x[:tokens, :256], chosen, shares, random_experts(4, 256, 128, form, x.dtype), activation
    )
cuda.sample(noise(2, 151_936, dtype=torch.float32), state.slots, state.batch)
for tokens, widths, out_type in (64, (4096, 1024, 1024), x.dtype), (600, (4096,), torch.float32):
    lora = random_lora([0], 4096, widths, [(1, 1, 1)], cuda.lora_tile_size(tokens), x.dtype)
    for given in x.new_empty(tokens, 4096), lora.order.new_zeros(tokens):
        cuda.add_lora(x.to(out_type), given, lora, 1, widths, 4096)
cuda.gated_lora(x, x, lora, 1, Activation())
cuda.rotate_store(x, Rotary(x.float()), state.batch, state.kv.to(FP8))
plain.short(64, state.kv.to(FP8), None)
for rows, bits in (1, 8), (64, 4), (65, 4):
    cuda.quantized_linear(x.new_zeros(rows, 256), random_quantized(64, 256, bits, 128), x[0, :64])
