"""What a set of kernels provides, and the tensors that they work on."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from appliance.config.model import Activation, AttentionSpec, MoESpec
from appliance.protocol.plan import PAGE_SIZE, Prefix

PADDING_SLOT = -1
AttentionGraphKey = tuple[int, ...]  # Empty for short rows that share nothing.
CHECKSUM_FACTOR = 0x9E3779B97F4A7C15 - 2**64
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


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous one."""
    return tensor.view(-1).view(torch.uint8)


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
    attended: Tensor  # [tokens, heads, value_dim]


class LayerCache(NamedTuple):
    """Where one layer's KV goes."""

    batch: Batch
    kv: Tensor  # [parts, pages, PAGE_SIZE, kv_heads, head_dim]. With one part, keys end in values.


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm, or with a bias a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    offset: float = 0.0  # Added to the weight.


class Projected(NamedTuple):
    out: Tensor
    normed: Tensor
    residual: Tensor  # In place of the one that was given.


@dataclass(frozen=True, slots=True)
class Rotary:
    angles: Tensor  # [positions, the dimensions that turn]: cosines, then sines.
    qk_norms: tuple[Norm, Norm] | None = None  # RMS norms of each head, applied first.
    is_interleaved: bool = False


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix of [outputs, inputs], whose values are (code - zero) * scale."""

    codes: Tensor  # Bytes. Of two codes in one, the first is in the low half.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # Likewise. Without them, the codes are floats: E4M3 or E2M1.
    order: Tensor | None  # The input that each column multiplies.
    inputs: int
    group: int  # Columns that share a scale; 0 is all.

    @property
    def bits(self) -> int:
        return 8 * self.codes.shape[1] // self.inputs


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    count: int
    width: int
    up: Tensor | Quantized  # [experts * 2 * width, hidden]: each one's gate, then its up.
    up_bias: Tensor | None
    down: Tensor | Quantized  # [experts * hidden, width]
    down_bias: Tensor | None
    is_partial: bool = (
        False  # A choice of `count` then stands for another rank's, and adds nothing.
    )


@dataclass(frozen=True, slots=True)
class Lora:
    """The adapters on the device, and which tokens of a batch each one changes."""

    # At a module's offset lie A as [rank, inputs], then B, scaled, as [rank, outputs].
    arena: Tensor
    table: Tensor  # [adapter slots, modules, 2] of int64: offset and rank, which may be 0.
    max_rank: int
    order: Tensor  # Indices of all tokens, grouped by adapter.
    # [tiles, 3]: adapter slot, first in `order`, and count. Tiles of NO_ADAPTER follow the others,
    # and empty ones come last.
    tiles: Tensor
    tile_size: int  # Bounds the counts.
    by_row: "Lora | None" = None  # For the last token of each row, where only those go on.


class Attention(Protocol):
    """Causal attention from `batch.queries` to paged KV, into `batch.attended`."""

    def plan(
        self, num_decode_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix],
    ) -> AttentionGraphKey | None:  # fmt: skip
        """Once a step. The first three lists describe the long rows, which follow the short ones.

        Steps of one size whose results are equal may replay the same graph. With None, none may.
        """

    def run(self, kv: Tensor, sinks: Tensor | None) -> None:
        """Once a layer."""


class Kernels(Protocol):
    def prepare_inputs(self, layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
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

    def gated_lora(
        self, gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
    ) -> Tensor:
        """`add_lora` for two modules, and `act_and_mul`. It may change `gate_up`."""

    def lora_tile_size(self, tokens: int) -> int: ...

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
        """Adds `x` times `scale` to `residual` in place, and returns the norm of the sum."""

    def norm_linear(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Tensor,
        bias: Tensor | None, activation: Activation | None,
    ) -> Projected:  # fmt: skip
        """`add_norm`, `linear` and, with an activation, `act_and_mul`."""

    def rope_and_store_kv(self, qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
        """Rotates queries into `batch.queries`, and rotated keys and plain values into `kv`."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half, times the second half."""

    def select_experts(
        self, logits: Tensor, correction: Tensor | None, spec: MoESpec
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their shares: both [tokens, chosen].

        `correction` is added to the scores for the choice, and not for the mix.
        """

    def fused_moe(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        weights: ExpertWeights,
        activation: Activation,
        dense: Tensor | None = None,
    ) -> Tensor:
        """For each token, `dense` plus its chosen experts' outputs, each times its share."""

    def attention(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> Attention:
        """`dtype` is the KV's, which may be an FP8. Pages behind a window are never read."""

    def sample(self, logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
        """One token for each row, or NO_TOKEN; also stored in `slots.tokens`.

        The token is the argmax of logit / temperature + Gumbel noise, among those that top-k,
        top-p and min-p all allow. The noise depends on (seed, position, token) alone.
        """
