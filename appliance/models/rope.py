"""The tables of rotary position angles."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from appliance.config.model import RopeSpec


class Angles:
    """Makes each table once. `context` is the server's; `positions` may be fewer."""

    def __init__(self, positions: int, context: int, device: torch.device) -> None:
        self._positions = torch.arange(positions, device=device).float()
        self._context = context
        self._tables: dict[RopeSpec, Tensor] = {}

    def __call__(self, spec: RopeSpec) -> Tensor:
        """[positions, rotated dimensions] in float32: the cosines, then the sines."""
        if spec not in self._tables:
            angles = torch.outer(self._positions, self._frequencies(spec).to(self._positions))
            self._tables[spec] = _table(angles, spec)
        return self._tables[spec]

    def by_axis(self, spec: RopeSpec) -> Callable[[Tensor], Tensor]:
        """From [3, tokens] times, rows and columns to a table with a row for each token."""
        frequencies = self._frequencies(spec).to(self._positions)
        axes = (
            torch.arange(3)
            .repeat_interleave(torch.tensor(spec.mrope_sections))
            .to(frequencies.device)
        )
        return lambda positions: _table(positions[axes].T * frequencies, spec)

    def _frequencies(self, spec: RopeSpec) -> Tensor:
        frequencies = 1.0 / spec.theta ** (
            torch.arange(0, spec.rotary_dim, 2).float() / spec.rotary_dim
        )
        if spec.kind == "longrope":  # Cached keys cannot change their factors as a text grows.
            return frequencies / torch.tensor(
                spec.long_factors
                if self._context > spec.original_max_positions
                else spec.short_factors
            )
        stretched = _stretched_share(spec, frequencies)
        return frequencies / spec.factor * stretched + frequencies * (1 - stretched)


def _table(angles: Tensor, spec: RopeSpec) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1).contiguous() * spec.attention_factor


def _stretched_share(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each frequency, 0 if it is kept and 1 if it is divided by the scaling factor."""
    pairs = len(frequencies)
    if spec.kind == "llama3":  # Blends by the number of turns.
        turns = frequencies * spec.original_max_positions / math.tau
        return ((spec.beta_fast - turns) / max(spec.beta_fast - spec.beta_slow, 1e-9)).clamp(0, 1)
    if spec.kind == "yarn":  # Blends by the index of the dimension.
        first, last = (
            pairs * math.log(spec.original_max_positions / (turns * math.tau), spec.theta)
            for turns in (spec.beta_fast, spec.beta_slow)
        )
        if spec.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, float(spec.kind == "linear"))
