"""The GPU that Triton compiles for."""

from functools import cache

import torch
import triton.language as tl

HOPPER = 9
DATACENTER_BLACKWELL = 10


@cache
def major_capability() -> int | None:
    """Returns the major number of the compute capability, or None without a GPU."""
    target = tl.target_info.current_target()
    return int(target.arch) // 10 if target else None


@cache
def num_sms(device: torch.device) -> int:
    """Returns the card's true count, not its profile's: each SM gets a persistent program."""
    if device.type != "cuda":
        return 2  # So that in Triton's interpreter, small tests take several waves.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
