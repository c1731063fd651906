"""Chooses the size of a step, so that its memory leaves a small GPU room for the KV pool."""

from dataclasses import dataclass

import torch

from appliance.config.engine import EngineConfig
from appliance.config.model import ModelSpec
from appliance.runner import memory

_GPU_TOKENS, _GPU_SLOTS = 8192, 512
_CPU_TOKENS, _CPU_SLOTS = 512, 64
_GPU_DRAFT_ROWS, _CPU_DRAFT_ROWS = 256, 32  # Past these, a row costs what its token is worth.
_DIVISORS = 1, 2, 4, 8  # Of a GPU's default step.
_MOST_SHARE = 1 / 3  # Of the memory that the weights leave, for a step of a default size.
# A GPU also holds the libraries' kernels and workspaces, and CUDA graphs, more for a larger step.
_LIBRARY_BYTES = 640 << 20
_GRAPH_BYTES = 896 << 20
_DRAFT_WORKSPACE_BYTES = 256 << 20  # A draft model has an attention workspace of its own.


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """The largest step that the engine may run."""

    tokens: int  # Of prefill.
    slots: int
    draft_rows: int  # A step with draft tokens has at most this many rows.

    @property
    def max_rows(self) -> int:
        return max(self.slots, self.draft_rows)

    @property
    def max_tokens(self) -> int:
        return self.tokens + self.max_rows


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    """What the memory of a step depends on, beside its size."""

    specs: list[ModelSpec]  # This rank's part of the model, and the draft model.
    dtype: torch.dtype
    on_gpu: bool
    max_length: int  # No sequence is longer.

    def bytes_for(self, step: StepSize) -> int:
        size = sum(
            memory.working_bytes(spec, self.dtype, step.max_tokens, step.max_rows, self.max_length)
            for spec in self.specs
        )
        if not self.on_gpu:
            return size
        size += _DRAFT_WORKSPACE_BYTES * (len(self.specs) - 1)
        scale = min(max(step.tokens / _GPU_TOKENS, step.slots / _GPU_SLOTS), 1)
        return size + _LIBRARY_BYTES + int(_GRAPH_BYTES * scale)


def step_size(config: EngineConfig, on_gpu: bool, divisor: int = 1) -> StepSize:
    """The sizes that flags give, and for the others, the defaults over `divisor`."""
    tokens, slots = (_GPU_TOKENS, _GPU_SLOTS) if on_gpu else (_CPU_TOKENS, _CPU_SLOTS)
    slots = config.slots or slots // divisor
    draft_rows = 0
    if config.speculation:
        most = _GPU_DRAFT_ROWS if on_gpu else _CPU_DRAFT_ROWS
        draft_rows = min(slots * (1 + config.speculation.length), most)
    return StepSize(
        tokens=config.step_tokens or tokens // divisor, slots=slots, draft_rows=draft_rows
    )


def step_divisor(config: EngineConfig, costs: StepCosts, room: int) -> int:
    """How much smaller than the default a step must be, if the weights leave `room` bytes."""
    if not costs.on_gpu:
        return 1
    for divisor in _DIVISORS:
        step = step_size(config, on_gpu=True, divisor=divisor)
        if costs.bytes_for(step) <= room * _MOST_SHARE:
            return divisor
    return _DIVISORS[-1]
