"""Cache groups as data: which layers of a decoder keep which kind of state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, DecoderSpec
from appliance.config.recurrent import RecurrentSpec
from appliance.protocol.plan import PAGE_SIZE, cdiv

MAX_SNAPSHOT_LAG = 64  # A prompt or a reply has a snapshot among its last so many tokens.
_STATE_ITEM_BYTES = 4  # Recurrent state is float32, since its errors add up.
_STATE_ALIGNMENT = 16  # In items.


class StateLimits(Struct, frozen=True, kw_only=True):
    """The memory for recurrent state, as the flags ask for it."""

    memory_ratio: float | None = None  # To the memory of the KV cache. None suits it to the model.
    max_states: int | None = None  # Of running sequences and snapshots. It replaces the ratio.


@dataclass(frozen=True, kw_only=True)
class CacheGroupSpec(ABC):
    """Layers whose state has one shape and one lifetime, and which so share a page table."""

    name: ClassVar[str]  # Of its kind, in reports of the engine's load.
    layers: tuple[int, ...]  # Among all of the model's.

    def layers_in(self, stage_layers: range) -> list[int]:
        """Returns the group's layers that lie in one pipeline stage."""
        return [layer for layer in self.layers if layer in stage_layers]

    @abstractmethod
    def page_bytes(self, stage_layers: range, itemsize: int) -> int:
        """Returns the size of one page, over the group's layers in one pipeline stage."""


@dataclass(frozen=True, kw_only=True)
class AttentionGroupSpec(CacheGroupSpec):
    """Layers whose pages hold KV."""

    attention: AttentionSpec
    readers: tuple[int, ...] = ()  # Further layers, which attend to the KV of one of `layers`.

    @property
    def token_values(self) -> int:
        """The size of one token's KV in one layer."""
        return self.attention.kv_parts * self.attention.num_kv_heads * self.attention.head_dim

    def page_bytes(self, stage_layers: range, itemsize: int) -> int:
        return len(self.layers_in(stage_layers)) * PAGE_SIZE * self.token_values * itemsize

    def index_page_bytes(self, stage_layers: range, itemsize: int) -> int:
        """Returns what a page takes beside that, for an indexer's keys. They are never FP8."""
        head_dim = self.attention.indexer.head_dim if self.attention.indexer else 0
        return len(self.layers_in(stage_layers)) * PAGE_SIZE * head_dim * itemsize


@dataclass(frozen=True, kw_only=True)
class FullAttentionSpec(AttentionGroupSpec):
    """Layers that attend to all earlier tokens."""

    name = "full_attention"


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSpec(AttentionGroupSpec):
    """Layers that attend to the last `window` tokens."""

    name = "sliding_window"
    full_tokens_ratio: float | None = None  # Of its pool to the full-attention pool, if given.
    # A sequence holds so many tokens more than its window, for a next turn that begins earlier.
    rewind_tokens: int = PAGE_SIZE

    @property
    def window(self) -> int:
        return self.attention.window

    @property
    def tokens_ahead(self) -> int:
        """A sequence is admitted with room for so many of its tokens. An image's must all fit."""
        return max(self.window, self.attention.max_image_tokens)


@dataclass(frozen=True, kw_only=True)
class RecurrentStateSpec(CacheGroupSpec):
    """Recurrent layers. A page is a snapshot of their state, as it was after a page of tokens.

    Beside the pool, each slot has a state of the same size, which its sequence advances.
    """

    name = "recurrent_state"
    mixer: RecurrentSpec
    max_drafts: int = 0  # Of one sequence in one step.
    limits: StateLimits
    ngram_layers: tuple[int, ...] = ()  # These have one more convolution,
    ngram_ring: tuple[int, int] = (0, 0)  # whose state has this shape.

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The tensors of one state in one layer, in the order of `LayerState`'s fields."""
        mixer = self.mixer
        shapes: list[tuple[int, ...]] = [
            (mixer.conv_width - 1 + self.max_drafts, mixer.conv_channels)
        ]
        if scan := mixer.scan:
            shapes.append((scan.num_heads, scan.value_dim, scan.key_dim))
            if self.max_drafts:  # One step reads the last one's drafts while it writes its own.
                shapes.append((2 * self.max_drafts + 1, scan.input_size + 2 * scan.num_heads))
        return shapes

    def layer_shapes(self, layer: int) -> list[tuple[int, ...]]:
        """`shapes`, and then any ring of the layer's n-gram convolution."""
        return [*self.shapes, self.ngram_ring] if layer in self.ngram_layers else self.shapes

    def page_bytes(self, stage_layers: range, itemsize: int) -> int:
        layers = self.layers_in(stage_layers)
        sizes = (aligned_size(shape) for layer in layers for shape in self.layer_shapes(layer))
        return sum(sizes) * _STATE_ITEM_BYTES


def aligned_size(shape: tuple[int, ...]) -> int:
    """The items that one tensor of a recurrent state takes."""
    return cdiv(math.prod(shape), _STATE_ALIGNMENT) * _STATE_ALIGNMENT


class CachePool(NamedTuple):
    """A cache group, and the number of pages that each DP-attention rank has for it."""

    spec: CacheGroupSpec
    num_pages: int

    def page_numbers(self, attn_dp_rank: int) -> range:
        """One rank's pages. They are numbered through all ranks, after the null page."""
        first = attn_dp_rank * self.num_pages + 1
        return range(first, first + self.num_pages)


def state_pool(pools: Sequence[CachePool]) -> CachePool | None:
    """A hybrid model's pool of snapshots, which is the last of its pools."""
    return pools[-1] if pools and isinstance(pools[-1].spec, RecurrentStateSpec) else None


def state_group(
    spec: DecoderSpec, max_drafts: int, limits: StateLimits
) -> RecurrentStateSpec | None:
    """A hybrid model's group of recurrent layers. It follows the groups of attention."""
    if not spec.recurrent:
        return None
    ngram_span = max((each.conv_span for each in spec.ngram_layers.values()), default=1)
    return RecurrentStateSpec(
        layers=tuple(spec.recurrent_layers),
        mixer=spec.recurrent,
        max_drafts=max_drafts,
        limits=limits,
        ngram_layers=tuple(spec.ngram_layers),
        ngram_ring=(ngram_span - 1 + max_drafts, spec.stream_size),
    )


def attention_groups(
    spec: DecoderSpec, swa_full_tokens_ratio: float | None = None
) -> list[AttentionGroupSpec]:
    """A decoder's groups that hold KV. The first is full attention, even if no layer has that.

    The prefix cache, a draft model's KV and the routed experts all go by that group's pages.
    """
    full: list[AttentionGroupSpec] = []
    others: list[AttentionGroupSpec] = []
    attentions = spec.attentions
    for attention, members in spec.attention_groups.items():
        layers = tuple(index for index in members if attentions[index].kv_source is None)
        readers = tuple(index for index in members if index not in layers)
        if attention.window:
            others.append(
                SlidingWindowSpec(
                    attention=attention,
                    layers=layers,
                    readers=readers,
                    full_tokens_ratio=swa_full_tokens_ratio,
                    rewind_tokens=MAX_SNAPSHOT_LAG if spec.recurrent else PAGE_SIZE,
                )
            )
        else:
            full.append(FullAttentionSpec(attention=attention, layers=layers, readers=readers))
    if len(full) > 1:
        raise StartError("full-attention layers that differ from each other are not supported")
    if not full:
        attention = replace(others[0].attention, window=0)
        full.append(FullAttentionSpec(attention=attention, layers=()))
    return full + others
