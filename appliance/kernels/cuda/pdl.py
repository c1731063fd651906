"""Programmatic dependent launch (PDL): from Hopper on, a kernel starts while the last one runs.

Until it has called `pdl_wait`, a kernel writes nothing, and reads only weights, recurrent states,
and the step's batch. On older GPUs these functions compile to nothing.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def supports_pdl() -> bool:
    """Whether the GPU has PDL. Every kernel that waits is launched with this as `launch_pdl`."""
    return bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def pdl_wait():
    """Waits until all earlier kernels have ended."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def pdl_launch_dependents():
    """Lets the next kernel start, once every program of this one has called it."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def pdl_wait_then_launch():
    """Waits, and only then lets the next kernel start: the order for a kernel that fills the GPU.

    A small kernel does the reverse, so that the next one starts at once.
    """
    pdl_wait()
    pdl_launch_dependents()
