"""The GPU that Triton compiles for."""

from functools import cache

import triton.language as tl

HOPPER = 9
DATACENTER_BLACKWELL = 10


@cache
def major_capability() -> int | None:
    """Returns the major number of the compute capability, or None without a GPU."""
    target = tl.target_info.current_target()
    return int(target.arch) // 10 if target else None
