"""The interface that each set of kernels implements, and the tensors that they work on.

A row is one sequence's part of a step. A decode row has one token, and decode rows come first. A
KV location is a token's index in the cache: page * PAGE_SIZE + offset.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from appliance.config.model import Activation, AttentionSpec, MoESpec
from appliance.config.quantization import CodeType, code_bits
from appliance.config.recurrent import RecurrentSpec
from appliance.kernels.recurrent import Recurrence, StateBatch
from appliance.protocol.plan import PAGE_SIZE, Prefix

PADDING_SLOT = -1  # The slot of a row that only fills a step up to a graph's size.
# The sizes of attention's launches that a step's token count does not settle. It is empty if all
# rows decode and share no prefix.
AttentionGraphKey = tuple[int, ...]
Gating = Literal["silu, then norm", "norm, then silu", "norm, then sigmoid"]
CHECKSUM_FACTOR = 0x9E3779B97F4A7C15 - 2**64  # The multiplier of the weights' hash, as an int64.
MAX_INDEX_SCORES = 1 << 24  # Indexed attention on a GPU holds so many in float32 at once.
FP8 = torch.float8_e4m3fn
LOGIT_GROUP = 128  # Sampling and top logprobs skip a group of so many logits by its maximum.
MIN_INPUT_RANGE = 1e-12  # A dynamic scale is made for at least this magnitude, and so is never 0.


@dataclass(frozen=True, slots=True)
class Slots:
    """The state of every running sequence, on the device, indexed by slot."""

    tokens: Tensor  # [slots, max length + 1]
    pages: Tensor  # [slots, max pages]
    computed: Tensor  # The number of tokens whose KV is written.
    filled: Tensor  # The number of tokens that the host gave. Samples are stored beyond them.
    seed_low: Tensor
    seed_high: Tensor
    output_start: Tensor  # The prompt's length.
    repetition_start: Tensor  # The first token that the repetition penalty sees.
    top_k: Tensor
    temperature: Tensor  # This and all after it are float32; the others int32.
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor's bytes, as a flat view."""
    return tensor.view(-1).view(torch.uint8)


def locate(slots: Slots, slot: Tensor, positions: Tensor) -> Tensor:
    """Returns the KV locations of these positions of these slots."""
    return slots.pages[slot, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's working buffers, which never move, since graphs hold their addresses."""

    slots: Tensor  # [rows]
    ends: Tensor  # [rows]: the sequence's length after this step; 0 for padding.
    last: Tensor  # [rows]: the index of the row's last token in this step.
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens]: page * PAGE_SIZE + offset, where the token's KV goes.
    queries: Tensor  # [tokens, heads, head_dim]
    attended: Tensor  # [tokens, heads, value_dim]
    # [tokens], if a spec has `max_image_tokens`: how many later tokens of its row each one sees.
    lookahead: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class KVQuantization:
    """How one layer's keys and values are stored in an FP8 cache: divided by their scales."""

    scales: Tensor  # [2, kv_heads] in float32: those of keys, then of values.
    limit: float  # Beyond this magnitude, a value loses more by saturating than by rounding.
    num_clipped: Tensor  # [1] of int64: counts such values, but for those of padding.


class IndexCache(NamedTuple):
    """What selects the tokens that one layer attends to. Both are in the model's dtype."""

    queries: Tensor  # [tokens, heads, head_dim]: the step's, which all layers share.
    # [pages, PAGE_SIZE, head_dim]. The last token of a whole block has the block's key. Any other
    # has its own, from which that is made. So a block is made anew if its last token is.
    keys: Tensor


class LayerCache(NamedTuple):
    """One layer's KV cache, and the batch that says where a step's tokens go in it."""

    batch: Batch
    # [2, pages, PAGE_SIZE, kv_heads, head_dim]: keys, then values. MLA has the keys alone, and each
    # of them ends in its value.
    kv: Tensor
    quantization: KVQuantization | None = None
    # [heads, 1]: the values' scales, which attention's output lacks. None if they are all 1.
    output_scales: Tensor | None = None
    index_cache: IndexCache | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMSNorm, or with a bias, of a LayerNorm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    offset: float = 0.0  # Added to the weight.


class Projected(NamedTuple):
    """The results of `Kernels.norm_linear`."""

    out: Tensor
    normed: Tensor  # The linear layer's input.
    residual: Tensor  # The new sum. The tensor that was passed in may or may not hold it.


@dataclass(frozen=True, slots=True)
class Rotary:
    """One layer's RoPE, and the QK norm before it."""

    angles: Tensor  # [positions, rotary dimensions]: cosines, then sines.
    qk_norms: tuple[Norm, Norm] | None = None  # RMSNorms over each query head and each key head.
    is_interleaved: bool = False  # Pairs are neighbours (GPT-J), and not the two halves (NeoX).
    skips_gates: bool = False  # Each query head of the input is followed by its output gate.
    norms_values: bool = False  # As `qk_norms` do, with no weight.
    keys_are_values: bool = False  # The input has no value heads, and its key heads serve twice.
    query_scales: Tensor | None = None  # [positions] in float32


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A quantized weight of [outputs, inputs], whose values are (code - zero) * scale * row scale.

    The shapes below hold until `Kernels.repack`. Routed experts lie one after the other in it.
    """

    code_type: CodeType
    codes: Tensor  # Bytes. Of two 4-bit codes in one, the first is in the low half.
    scales: Tensor  # [outputs, groups]: floats, but for MXFP4 and NVFP4 the bytes of their format.
    inputs: int
    group: int  # The number of columns that share a scale; 0 is all.
    block_rows: int = 1  # Each run of this many outputs, in every module, has equal scales.
    zeros: Tensor | None = None  # [outputs, groups] of bytes, for unsigned codes.
    row_scales: Tensor | None = None  # [outputs, 1] in float32, for NVFP4.
    order: Tensor | None = None  # The input that each column multiplies, for GPTQ's act-order.
    # W8A8: each token's inputs are rounded to `code_type` too, with a scale for each group.
    quantizes_input: bool = False
    # [experts, or 1] in float32, with any stride: static scales for that. Without them, a scale
    # maps the largest magnitude in its group to the largest code.
    input_scales: Tensor | None = None

    @property
    def bits(self) -> int:
        return code_bits(self.code_type)


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """The stacked weights of the routed experts that this rank holds for one MoE layer."""

    count: int
    width: int  # Each expert's intermediate size.
    up: Tensor | Quantized  # [experts * 2 * width, hidden]: each one's gate, if any, and up.
    up_bias: Tensor | None
    down: Tensor | Quantized  # [experts * hidden, width]
    down_bias: Tensor | None
    # With expert parallelism, an id of `count` stands for another rank's expert, and adds nothing.
    is_partial: bool = False


class SharedOutput(NamedTuple):
    """The output of an MoE layer's shared expert."""

    hidden: Tensor
    gate: Tensor | None = None  # [1, hidden]: a token takes sigmoid(x @ gate.T) of it.


@dataclass(frozen=True, slots=True)
class Lora:
    """The LoRA adapters on the device, and which tokens of a batch each one changes."""

    # At a module's offset lie A as [rank, inputs], then B, scaled, as [rank, outputs].
    arena: Tensor
    table: Tensor  # [adapter slots, modules, 2] of int64: offset and rank, which may be 0.
    max_rank: int
    order: Tensor  # Indices of all tokens, grouped by adapter.
    # [tiles, 3]: adapter slot, start in `order`, and number of tokens. Tiles of NO_ADAPTER follow
    # the others, and empty ones come last.
    tiles: Tensor
    tile_size: int  # The most tokens in a tile.
    by_row: "Lora | None" = None  # The same for each row's last token, where only those go on.


class SoftmaxStats(NamedTuple):
    """What one pass over rows of logits tells of them."""

    maxes: Tensor  # [rows, 1]
    log_sums: Tensor  # [rows, 1]: the log of the sum of exp((logit - maximum) / temperature).
    group_maxes: Tensor  # [rows, groups of LOGIT_GROUP], over the tokens that can be sampled.


class PlannedAttention(Protocol):
    """Causal attention from `batch.queries` to paged KV, into `batch.attended`."""

    def plan(
        self, num_decode_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix], *, looks_ahead: bool = False,
    ) -> AttentionGraphKey | None:  # fmt: skip
        """Prepares a step, for all its layers.

        `counts`, `ends` and `pages` describe the prefill rows, which follow the decode rows: their
        tokens in this step, their lengths after it, and their page tables. `prefixes` are the
        groups of decode rows that share a prefix. Unless it `looks_ahead`, no token has lookahead.

        Steps of one size whose keys are equal may replay the same graph. With None, none may.
        """


class Attention(PlannedAttention, Protocol):
    """Attention to all earlier tokens, or to a window of them."""

    def run(self, kv: Tensor, sinks: Tensor | None, *, last_tokens_only: bool = False) -> None:
        """Computes one layer's attention for the planned step. `sinks` is [heads].

        With `last_tokens_only`, a row's other tokens may keep the output that they had.
        """


class IndexedAttention(PlannedAttention, Protocol):
    """Attention to the blocks that an indexer scores highest, and to the block that is not whole.

    A block's score is the sum over the indexer's heads of relu(query * key). Ties go to the first.
    """

    def run(self, kv: Tensor, index: IndexCache) -> None:
        """Computes one layer's attention for the planned step."""


class Kernels(Protocol):
    """The operations of a forward pass and of sampling. A module of functions implements them."""

    def prepare_inputs(self, layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
        """Fills `batch` and advances `slots.computed`.

        `layout` begins with the slot of each row, then `rows + 1` offsets of their tokens. A row
        of PADDING_SLOT gets zeros, so that its KV goes to the null page.
        """

    def place_drafts(self, drafts: Tensor, slots: Slots, batch: Batch) -> None:
        """Fills the rows that follow some decode rows with their draft tokens, and stores those.

        A line of `drafts` has a decode row, the number of its drafts, and those. In place of
        NO_TOKEN comes the token that a draft model has left in `slots.tokens`.
        """

    def accept_drafts(self, drafts: Tensor, sampled: Tensor, slots: Slots, batch: Batch) -> None:
        """Accepts each draft that equals the sample before it, up to the first that does not.

        It advances `slots.computed` by those. The other drafts' rows of `sampled` become REJECTED.
        A row that gave no token is rejected too, so that the next step meets its fault undrafted.
        """

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns x @ weight.T + bias, for an `x` of [tokens, inputs]."""

    def repack(self, weight: Quantized, num_experts: int) -> Quantized:
        """Returns a loaded weight as these kernels take it, having reordered its tensors in place.

        Each expert's bytes stay its own; a dense layer has one. 8-bit codes with one scale in a
        row stay as they are, so that a weight update can overwrite them.
        """

    def quantized_linear(
        self, x: Tensor, weight: Quantized, bias: Tensor | None,
        input_activation: Activation | None = None,
    ) -> Tensor:  # fmt: skip
        """Computes `linear` with a repacked weight, and with an activation, `act_and_mul` first."""

    def quantized_norm_linear(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Quantized,
        bias: Tensor | None, activation: Activation | None,
    ) -> Projected:  # fmt: skip
        """Computes `norm_linear` with a repacked weight."""

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        """Computes `linear` with no bias and a float32 result."""

    def add_lora(
        self, out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
    ) -> None:
        """Adds x @ A.T @ B to `out`, with each token's adapter.

        The columns of `out` belong to up to three modules of these `widths`, from `module` on.
        An `x` of token ids stands for their one-hot rows, each `inputs` wide.
        """

    def gated_lora(
        self, gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
    ) -> Tensor:
        """Computes `add_lora` for the gate and up modules, then `act_and_mul`.

        `gate_up` may be overwritten.
        """

    def lora_tile_size(self, tokens: int) -> int:
        """Returns the `Lora.tile_size` to use for a step of so many tokens."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
        """Adds `x` times `scale` to `residual` in place, and returns the norm of the sum.

        With no residual, the result is the norm of `x`, unscaled.
        """

    def norm_linear(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Tensor,
        bias: Tensor | None, activation: Activation | None,
    ) -> Projected:  # fmt: skip
        """Computes `add_norm`, `linear` and, with an activation, `act_and_mul`."""

    def rope_and_store_kv(
        self, qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor,
        quantization: KVQuantization | None = None,
    ) -> None:  # fmt: skip
        """Applies QK norm and RoPE, and writes queries to `batch.queries` and KV to the cache.

        `qkv` is [tokens, heads * head_dim], with the query heads, and any key and value heads.
        With `quantization`, each query is multiplied by its keys' scale, so that attention's scores
        are right as they are.
        """

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Returns the activation of each row's first half, times its second half."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Returns x * sigmoid(gate), for an `x` of [tokens, heads, dim].

        `gate` has a value for each element or for each head, and any strides of tokens and heads.
        """

    def scale_both(self, first: Tensor, second: Tensor, scale: Tensor) -> None:
        """Multiplies two contiguous tensors of one shape, in place, by the one value of `scale`."""

    def select_experts(
        self, logits: Tensor, correction: Tensor | None, spec: MoESpec, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's top-k expert ids, best first, and their weights: [tokens, k] each.

        `correction` is a bias that is added to the scores for the choice, and not for the weights.
        `scales` has a factor for each expert, which is the last to multiply its weight.
        """

    def fused_moe(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        weights: ExpertWeights,
        activation: Activation,
        shared: SharedOutput | None = None,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts' outputs, plus the shared expert's.

        `chosen` and `shares` are the ids and weights from `select_experts`.
        """

    def attention(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> Attention:
        """Returns the attention for all layers of one spec and sliding window (0 for none).

        `dtype` is the KV cache's, which may be FP8. Pages behind the window are never read.
        """

    def packed_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Returns an encoder's attention: each token's, to the tokens from its start to its end.

        `q`, `k` and `v` are [tokens, heads, head_dim], with any stride of tokens. The spec's
        window counts the token itself, and reaches as far ahead as behind.
        """

    def indexed_attention(
        self, slots: Slots, batch: Batch, spec: AttentionSpec
    ) -> IndexedAttention:
        """Returns the attention for all layers of a spec that has an indexer."""

    def recurrence(self, spec: RecurrentSpec, batch: StateBatch) -> Recurrence:
        """Returns the operations of a hybrid model's recurrent layers."""

    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: Norm, group_size: int, *, gating: Gating
    ) -> Tensor:
        """Multiplies by an activation of `gate`, and takes an RMSNorm over each group of columns.

        The norm's weight covers one group, or all. `gate` is [tokens, columns], or [tokens, parts,
        whole groups' columns], and only its last stride must be 1.
        """

    def penalize(self, logits: Tensor, slots: Slots, batch: Batch) -> None:
        """Applies each row's repetition, frequency and presence penalties, in that order.

        They are derived from the slot's tokens. The last two count only those of the output.
        """

    def softmax_stats(
        self, logits: Tensor, rows: Tensor, temperatures: Tensor, sampled_ids: int
    ) -> SoftmaxStats:
        """Summarizes some rows, each with its temperature. Other rows do not change its bits."""

    def sample(self, logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
        """Returns a token for each row, or NO_TOKEN, and also stores it in `slots.tokens`.

        The token is the argmax of logit / temperature + Gumbel noise, among those that top-k,
        top-p and min-p all allow. The noise depends on (seed, position, token) alone.
        """
