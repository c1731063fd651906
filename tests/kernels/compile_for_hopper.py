"""Compiles each Triton kernel for sm_90 with no GPU, and prints its name."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from appliance.kernels import cuda
from appliance.kernels.cuda.decode import attend_short
from appliance.kernels.interface import FP8, Rotary
from tests.kernels.states import State, noise, random_lora, random_quantized

launch = triton.JITFunction.run


def compile_only(kernel, *args, **options):
    assert launch(kernel, *args, **options | {"warmup": True}).asm["cubin"]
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
cuda.add_norm(x, x, x[0], 1e-5)
cuda.gated_silu(x)
for norms in None, (norm, norm):
    cuda.rotate_store(x, Rotary(x.float(), norms, 1e-6), state.batch, state.kv)
for rows in 1, 64:
    attend_short(rows, state.slots, state.batch, state.kv)
cuda.sample(noise(2, 151_936, dtype=torch.float32), state.slots, state.batch)
for tokens, widths, out_type in (64, (4096, 1024, 1024), x.dtype), (600, (4096,), torch.float32):
    lora = random_lora([0], 4096, widths, [(1, 1, 1)], cuda.lora_tile_size(tokens), x.dtype)
    for given in x.new_empty(tokens, 4096), lora.order.new_zeros(tokens):
        cuda.add_lora(x.to(out_type), given, lora, 1, widths, 4096)
cuda.rotate_store(x, Rotary(x.float(), None, 1e-6), state.batch, state.kv.to(FP8))
attend_short(64, state.slots, state.batch, state.kv.to(FP8))
for rows, bits in (1, 8), (64, 4), (65, 4):
    cuda.quantized_linear(x.new_zeros(rows, 256), random_quantized(64, 256, bits, 128), x[0, :64])
