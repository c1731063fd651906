"""How much memory a device has, and how much of it the KV cache may take."""

import torch

from appliance.config.errors import StartError
from appliance.config.host_memory import free_and_total_on_host

GIB = 2**30
_CPU_SHARE = 0.25  # Of what is free. Unlike a GPU, the host's memory has other users.
_CPU_MODELS_SHARE = 0.5  # Likewise, for all models together.
_CONTEXT_BYTES = 768 << 20  # A process takes about so much of a GPU before it allocates any.


def free_and_total(device: torch.device) -> tuple[int, int]:
    """Returns the device's free and total bytes, on the CPU within the container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    return free_and_total_on_host()


def context_bytes(device: torch.device) -> int:
    return _CONTEXT_BYTES if device.type == "cuda" else 0


def default_cpu_pool_bytes() -> int:
    return int(free_and_total(torch.device("cpu"))[0] * _CPU_SHARE)


def usable_and_total(
    device: torch.device, num_ranks: int, utilization: float | None, limit: int | None = None
) -> tuple[int, int]:
    """One rank's share of what is free, and of the total.

    The first is at most the fraction `utilization`, and with the CUDA context at most `limit`.
    """
    free, total = free_and_total(device)
    usable = min(free, int(total * (utilization or 1))) // num_ranks
    if limit is not None:
        usable = min(usable, limit - context_bytes(device))
    return usable, total // num_ranks


def bytes_for_models(device: torch.device, usable: int, utilization: float | None) -> int:
    """What all models may have of a device on which the first of them found `usable` bytes."""
    if device.type == "cuda" or utilization:
        return usable + context_bytes(device)
    return int(usable * _CPU_MODELS_SHARE)


def kv_budget(
    device: torch.device,
    weights: int,
    working: int,
    fraction: float | None,
    num_ranks: int = 1,
    utilization: float | None = None,
    limit: int | None = None,
) -> int:
    """The bytes for KV pages and adapters, asked before the weights are allocated.

    `weights` and `working` are the bytes of those and of a step. `num_ranks` share the device.
    """
    free, total = usable_and_total(device, num_ranks, utilization, limit)
    room = free - weights - working
    if room < 0:
        raise StartError(
            f"too little memory: the weights need {weights / GIB:.1f} GiB and a step "
            f"{working / GIB:.1f} GiB, but {device.type} has {free / GIB:.1f} GiB free; "
            f"{'raise --gpu-memory-utilization' if utilization else 'free some'}, "
            "choose a smaller model, or lower --chunked-prefill-size and --max-running-requests"
        )
    if fraction is None:
        return room if device.type == "cuda" or utilization or limit else int(room * _CPU_SHARE)
    if fraction * total <= weights:
        raise StartError(
            f"too little memory: --mem-fraction-static {fraction:g} allows "
            f"{fraction * total / GIB:.2f} GiB but the weights need {weights / GIB:.2f}; raise it"
        )
    return min(room, int(fraction * total) - weights)
