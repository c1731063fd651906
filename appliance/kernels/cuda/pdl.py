"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it runs.

Until it has waited, a kernel writes nothing, and reads only weights and what `prepare_inputs` gave.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def is_chained() -> bool:
    """Each kernel that waits is launched with this as its `launch_pdl`."""
    return bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def wait():
    """Until all earlier kernels have ended."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def start_next():
    """The next kernel starts once all of this one's programs have said so."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def take_turn():
    """For a kernel that fills the chip. A small one lets the next start at once."""
    wait()
    start_next()
