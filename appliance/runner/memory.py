"""How much memory a device has, and how much of it the KV cache may take."""

from pathlib import Path

import psutil
import torch

from appliance.config.errors import StartError

GIB = 2**30
_CPU_SHARE = 0.25  # Of what is free. Unlike a GPU, the host's memory has other users.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_and_total(device: torch.device) -> tuple[int, int]:
    """Returns the device's free and total bytes, on the CPU within the container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    limit, used = cgroup_memory(Path("/sys/fs/cgroup")) or (host.total, 0)
    return min(host.available, limit - used), min(host.total, limit)


def cgroup_memory(root: Path) -> tuple[int, int] | None:
    """A container's limit and use, which the host's figures do not show."""
    for limit, statistics, key in _CGROUP_FILES:
        try:
            lines = dict(line.split() for line in (root / statistics).read_text().splitlines())
            return int((root / limit).read_text()), int(lines[key])
        except (OSError, ValueError, KeyError):  # No such version of cgroups, or no limit.
            continue
    return None


def usable_and_total(
    device: torch.device, num_ranks: int, utilization: float | None
) -> tuple[int, int]:
    """One rank's share of what is free, up to the fraction `utilization`; and of the total."""
    free, total = free_and_total(device)
    return min(free, int(total * (utilization or 1))) // num_ranks, total // num_ranks


def kv_budget(
    device: torch.device,
    weights: int,
    working: int,
    fraction: float | None,
    num_ranks: int = 1,
    utilization: float | None = None,
) -> int:
    """The bytes for KV pages and adapters, asked before the weights are allocated.

    `weights` and `working` are the bytes of those and of a step. `num_ranks` share the device.
    """
    free, total = usable_and_total(device, num_ranks, utilization)
    room = free - weights - working
    if room <= 0:
        raise StartError(
            f"too little memory: the weights need {weights / GIB:.1f} GiB and a step "
            f"{working / GIB:.1f} GiB, but {device.type} has {free / GIB:.1f} GiB free; "
            f"{'raise --gpu-memory-utilization' if utilization else 'free some'}, "
            "choose a smaller model, or lower --chunked-prefill-size and --max-running-requests"
        )
    if fraction is None:
        return room if device.type == "cuda" or utilization else int(room * _CPU_SHARE)
    if fraction * total <= weights:
        raise StartError(
            f"too little memory: --mem-fraction-static {fraction:g} allows "
            f"{fraction * total / GIB:.2f} GiB but the weights need {weights / GIB:.2f}; raise it"
        )
    return min(room, int(fraction * total) - weights)
