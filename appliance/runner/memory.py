"""How much memory there is, and how much of it becomes KV pages."""

import math
import mmap
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from appliance.config.errors import StartError
from appliance.config.model import EncoderSpec, LayerSpec, MlpSpec, ModelSpec
from appliance.protocol.plan import PAGE_SIZE

GIB = 2**30
_CPU_SHARE = 0.25  # Of what is free. Unlike a GPU, the host's memory has other users.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the CPU, the memory is taken only as it is written to."""
    if device.type != "cpu" or not all(shape):
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def free_and_total(device: torch.device) -> tuple[int, int]:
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


def page_bytes(layers: Iterable[LayerSpec], dtype: torch.dtype) -> int:
    mixers = [layer.mixer for layer in layers]
    token = sum(mixer.kv_parts * mixer.num_kv_heads * mixer.head_dim for mixer in mixers)
    return PAGE_SIZE * token * dtype.itemsize


def working_bytes(
    spec: ModelSpec, dtype: torch.dtype, tokens: int, slots: int, context: int
) -> int:
    """A bound on what the largest step needs beside weights and KV."""
    if isinstance(spec, EncoderSpec):
        width = 3 * spec.intermediate_size + 5 * spec.hidden_size
        rotary_dims = 0
    else:
        width = max(_activation_width(layer, spec.hidden_size) for layer in spec.layers)
        rotary_dims = sum(rope.rotary_dim for rope in spec.ropes)
    activations = tokens * (width + 4 * spec.hidden_size) * dtype.itemsize
    logits = slots * spec.vocab_size * 4  # Penalties and logprobs work on copies of them.
    tables = context * (slots * 5 + rotary_dims * 4)
    return 2 * activations + 4 * logits + tables


def _activation_width(layer: LayerSpec, hidden_size: int) -> int:
    """Returns the values that a layer's attention and MLP hold for each token."""
    attention, mlp = layer.mixer, layer.mlp
    qkv = (3 * attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
    if isinstance(mlp, MlpSpec):
        return qkv + 3 * mlp.intermediate_size
    shared = 3 * mlp.shared_expert.intermediate_size if mlp.shared_expert else 0
    return qkv + shared + mlp.top_k * (mlp.intermediate_size + hidden_size) + 8 * mlp.num_experts


def kv_budget(
    device: torch.device, weights: int, working: int, fraction: float | None, sharers: int = 1
) -> int:
    """Bytes for KV pages. Called before the weights are allocated."""
    free, total = (size // sharers for size in free_and_total(device))
    room = free - weights - working
    if room <= 0:
        raise StartError(
            f"too little memory: the weights need {weights / GIB:.1f} GiB and a step "
            f"{working / GIB:.1f} GiB, but {device.type} has {free / GIB:.1f} GiB free; free some, "
            "choose a smaller model, or lower --chunked-prefill-size and --max-running-requests"
        )
    if fraction is None:
        return room if device.type == "cuda" else int(room * _CPU_SHARE)
    if fraction * total <= weights:
        raise StartError(
            f"too little memory: --mem-fraction-static {fraction:g} allows "
            f"{fraction * total / GIB:.2f} GiB but the weights need {weights / GIB:.2f}; raise it"
        )
    return min(room, int(fraction * total) - weights)
