"""What a set of kernels provides, and the tensors that they work on."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from appliance.protocol.plan import PAGE_SIZE

PADDING_SLOT = -1
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, slots=True)
class Slots:
    """The state of every running sequence, on the device, indexed by slot."""

    tokens: Tensor  # [slots, max length + 1]
    pages: Tensor  # [slots, max pages]
    computed: Tensor  # Positions whose KV is written.
    filled: Tensor  # Tokens that the host gave. Samples are stored only beyond them.
    seed_low: Tensor
    seed_high: Tensor
    top_k: Tensor
    temperature: Tensor  # This and the next two are float32; all others int32.
    top_p: Tensor
    min_p: Tensor


def locate(slots: Slots, slot: Tensor, positions: Tensor) -> Tensor:
    """Where the KV of these positions lies."""
    return slots.pages[slot, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's working buffers. They never move, since graphs hold their addresses."""

    slots: Tensor  # [rows]
    ends: Tensor  # [rows]: the length after this step; 0 for padding.
    last: Tensor  # [rows]: the index of the row's last token in this step.
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens]: page * PAGE_SIZE + offset, where the token's KV goes.
    queries: Tensor  # [tokens, heads, head_dim]
    attended: Tensor  # [tokens, heads, head_dim]


@dataclass(frozen=True, slots=True)
class Rotary:
    angles: Tensor  # [positions, head_dim]: cosines, then sines.
    qk_norms: tuple[Tensor, Tensor] | None  # RMS norms of each head, applied first.
    eps: float


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix of [outputs, inputs], whose values are (code - zero) * scale."""

    codes: Tensor  # Bytes: each an FP8, or with `zeros` two integers, the first in the low half.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # [outputs, groups]
    order: Tensor | None  # The input that each column multiplies.
    inputs: int
    group: int  # Columns that share a scale; 0 is all.


@dataclass(frozen=True, slots=True)
class Lora:
    """The adapters on the device, and which tokens of a batch each one changes."""

    # At a module's offset lie A as [rank, inputs], then B, scaled, as [rank, outputs].
    arena: Tensor
    table: Tensor  # [adapter slots, modules, 2] of int64: offset and rank, which may be 0.
    max_rank: int
    order: Tensor  # Indices of the tokens that have an adapter, grouped by it.
    tiles: Tensor  # [tiles, 3]: adapter slot, first in `order`, and count, which may be 0.
    tile_size: int  # Bounds the counts.


class Attention(Protocol):
    """Causal attention from `batch.queries` to paged KV, into `batch.attended`."""

    def plan(
        self, short_rows: int, counts: list[int], ends: list[int], pages: list[list[int]]
    ) -> None:
        """Once a step. The lists describe the long rows, which follow the short ones."""

    def run(self, kv: Tensor) -> None:
        """Once a layer. `kv` is [2, pages, PAGE_SIZE, kv_heads, head_dim]."""


class Kernels(Protocol):
    def prepare(self, layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
        """Fills `batch` and advances `slots.computed`.

        `layout` begins with the slot of each row, then `rows + 1` offsets of their tokens.
        """

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def quantized_linear(self, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor: ...

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        """As `linear`, with a float32 result."""

    def add_lora(
        self, out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
    ) -> None:
        """Adds x A B to `out`, whose columns belong to up to three modules, from `module` on.

        An `x` of token ids stands for their one-hot rows, each `inputs` wide.
        """

    def lora_tile_size(self, tokens: int) -> int: ...

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMS norm of the sum."""

    def rotate_store(self, qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
        """Rotates queries into `batch.queries`, and rotated keys and plain values into `kv`."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """silu(first half) * second half."""

    def attention(self, slots: Slots, batch: Batch, kv: Tensor) -> Attention:
        """For layers whose KV has the shape and the type of `kv`, which may be an FP8."""

    def sample(self, logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
        """One token for each row, or NO_TOKEN; also stored in `slots.tokens`.

        The token is the argmax of logit / temperature + Gumbel noise, among those that top-k,
        top-p and min-p all allow. The noise depends on (seed, position, token) alone.
        """
