"""A learned factor on the residual stream. Unlike torch's kernels, it lets the next start early."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.protocol.plan import cdiv

_BLOCK_N = 1024


def scale_both(first: Tensor, second: Tensor, scale: Tensor) -> None:
    num_tokens, width = first.shape
    _scale_both_kernel[(num_tokens, cdiv(width, _BLOCK_N))](
        first, second, scale, N=width, BLOCK_N=_BLOCK_N, launch_pdl=supports_pdl()
    )


@triton.jit
def _scale_both_kernel(first_ptr, second_ptr, scale_ptr, N: tl.constexpr, BLOCK_N: tl.constexpr):
    """Computes first *= scale, and second *= scale.

    Grid: (tokens, blocks of BLOCK_N columns)

    first, second: [tokens, N]
    """
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs = tl.program_id(0).to(tl.int64) * N + columns
    mask = columns < N
    scale = tl.load(scale_ptr).to(tl.float32)
    pdl_launch_dependents()
    pdl_wait()
    first = tl.load(first_ptr + offs, mask=mask)
    second = tl.load(second_ptr + offs, mask=mask)
    tl.store(first_ptr + offs, first * scale, mask=mask)
    tl.store(second_ptr + offs, second * scale, mask=mask)
