"""The tables of cosines and sines for rotary position embeddings (RoPE)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.model import RopeSpec
from appliance.layers.context import ForwardContext, MRopeTables


class RopeTables:
    """Makes each distinct table once, for all layers and models that use it."""

    def __init__(self, num_positions: int, context_length: int, device: torch.device) -> None:
        """`context_length` is the server's. The KV pool may hold fewer, `num_positions`."""
        self.device = device
        self._positions = torch.arange(num_positions, device=device).float()
        self._context_length = context_length
        self._tables: dict[RopeSpec | None, Tensor] = {}
        self._query_scales: dict[RopeSpec, Tensor] = {}

    def get(self, spec: RopeSpec | None) -> Tensor:
        """Returns [positions, rotary_dim] in float32: the cosines, then the sines.

        With no RoPE, the table rotates one pair of dimensions by an angle of zero. So the same
        kernel stores the KV of every layer.
        """
        if spec not in self._tables:
            if spec:
                table = _cos_sin(torch.outer(self._positions, self.frequencies(spec)), spec)
            else:
                table = self._positions.new_tensor([1.0, 0.0]).repeat(len(self._positions), 1)
            self._tables[spec] = table
        return self._tables[spec]

    def query_scales(self, spec: RopeSpec | None) -> Tensor | None:
        """Returns the factor of each position's queries, if they have any."""
        if not (spec and spec.query_growth):
            return None
        if spec not in self._query_scales:
            num_contexts = (self._positions / spec.original_max_positions).floor()
            self._query_scales[spec] = 1 + spec.query_growth * num_contexts.log1p()
        return self._query_scales[spec]

    def frequencies(self, spec: RopeSpec) -> Tensor:
        """Returns the angle that each pair of dimensions advances by from position to position."""
        base = 1.0 / spec.theta ** (torch.arange(0, spec.rotary_dim, 2).float() / spec.rotary_dim)
        if spec.kind == "longrope":
            # Cached keys cannot change their factors as a text grows, so the context decides.
            is_long = self._context_length > spec.original_max_positions
            scaled = base / torch.tensor(spec.long_factors if is_long else spec.short_factors)
        else:
            interpolated = _interpolation_weights(spec, base)
            scaled = base / spec.factor * interpolated + base * (1 - interpolated)
        scaled[len(scaled) - spec.num_still_pairs :] = 0
        return scaled.to(self._positions)


class MRope:
    """Multimodal RoPE, in which each frequency follows a token's time, its row or its column."""

    def __init__(self, spec: RopeSpec, tables: RopeTables, index_block_size: int) -> None:
        """`index_block_size` is that of the model's indexer, or 0."""
        self._spec = spec
        self._block_size = index_block_size
        self._frequencies = tables.frequencies(spec)
        sections = torch.tensor(spec.mrope_sections)
        if spec.mrope_takes_turns:  # Time takes the turns of an axis that has had its share.
            pairs = torch.arange(len(self._frequencies))
            axes = torch.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0)
        else:
            axes = torch.arange(3).repeat_interleave(sections)
        self._axes = axes.to(tables.device)  # The axis that each frequency follows.

    def prepare(self, context: ForwardContext, num_tokens: int) -> ForwardContext:
        """Returns the context with a table for this pass, in which each token has its own row."""
        deltas = context.buffers.mrope_deltas
        if deltas is None or not context.layer_caches:
            return context
        if dp_tokens := context.buffers.dp_tokens:
            deltas = deltas[:, dp_tokens.local_indices[: dp_tokens.num_selected(num_tokens)]]
        else:
            deltas = deltas[:, :num_tokens]
        positions = context.positions[: deltas.shape[1]]
        by_block = None
        if self._block_size:
            by_block = self._table(positions - positions % self._block_size + deltas[3:])
        rows = torch.arange(len(positions), dtype=positions.dtype, device=positions.device)
        tables = MRopeTables(self._table(positions + deltas[:3]), by_block, rows)
        return replace(context, mrope=tables)

    def _table(self, positions: Tensor) -> Tensor:
        """`positions` is [3, tokens]."""
        return _cos_sin(positions[self._axes].T * self._frequencies, self._spec)


def _cos_sin(angles: Tensor, spec: RopeSpec) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1).contiguous() * spec.attention_factor


def _interpolation_weights(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """Returns 0 for each frequency that is kept, and 1 for each that is divided by the factor."""
    num_pairs = len(frequencies)
    if spec.kind == "llama3":  # Blends by the number of rotations.
        rotations = frequencies * spec.original_max_positions / math.tau
        blended_range = max(spec.beta_fast - spec.beta_slow, 1e-9)
        return ((spec.beta_fast - rotations) / blended_range).clamp(0, 1)
    if spec.kind == "yarn":  # Blends by the index of the pair.
        first = _pair_with_rotations(spec.beta_fast, spec)
        last = _pair_with_rotations(spec.beta_slow, spec)
        if spec.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, spec.rotary_dim - 1)
        blended_range = last - first if last != first else 1e-3
        return ((torch.arange(num_pairs) - first) / blended_range).clamp(0, 1)
    return torch.ones(num_pairs) if spec.kind == "linear" else torch.zeros(num_pairs)


def _pair_with_rotations(rotations: float, spec: RopeSpec) -> float:
    """Returns the index of the pair that rotates so many times over the original positions."""
    num_pairs = spec.rotary_dim // 2
    return num_pairs * math.log(spec.original_max_positions / (rotations * math.tau), spec.theta)
