"""The table of rotary position angles."""

import math

import torch
from torch import Tensor

from appliance.config.model import RopeSpec


def rotary_table(spec: RopeSpec, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """[positions, head_dim] in float32: the cosines, then the sines."""
    frequencies = 1.0 / spec.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    stretched = _stretched_share(spec, frequencies)
    frequencies = frequencies / spec.factor * stretched + frequencies * (1 - stretched)
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * spec.magnitude


def _stretched_share(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each frequency, 0 if it is kept and 1 if it is divided by the scaling factor."""
    pairs = len(frequencies)
    if spec.kind == "llama3":  # Blends by the number of turns.
        turns = frequencies * spec.original_positions / math.tau
        return ((spec.fast - turns) / max(spec.fast - spec.slow, 1e-9)).clamp(0, 1)
    if spec.kind == "yarn":  # Blends by the index of the dimension.
        first, last = (
            pairs * math.log(spec.original_positions / (turns * math.tau), spec.theta)
            for turns in (spec.fast, spec.slow)
        )
        if spec.whole_dims:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, float(spec.kind == "linear"))
