"""Cache groups as data: which layers of a decoder keep which kind of state."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, DecoderSpec
from appliance.protocol.plan import PAGE_SIZE


@dataclass(frozen=True, kw_only=True)
class CacheGroupSpec:
    """Layers whose KV has one shape and one lifetime, and which so share a page table."""

    name: ClassVar[str]  # Of its kind, in reports of the engine's load.
    attention: AttentionSpec
    layers: tuple[int, ...]  # Among all of the model's.

    def layers_in(self, stage_layers: range) -> list[int]:
        """Returns the group's layers that lie in one pipeline stage."""
        return [layer for layer in self.layers if layer in stage_layers]

    def page_bytes(self, stage_layers: range, itemsize: int) -> int:
        """Returns the size of one page, over the group's layers in one pipeline stage."""
        attention = self.attention
        token_values = attention.kv_parts * attention.num_kv_heads * attention.head_dim
        return len(self.layers_in(stage_layers)) * PAGE_SIZE * token_values * itemsize


@dataclass(frozen=True, kw_only=True)
class FullAttentionSpec(CacheGroupSpec):
    """Layers that attend to all earlier tokens."""

    name = "full_attention"


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSpec(CacheGroupSpec):
    """Layers that attend to the last `window` tokens."""

    name = "sliding_window"
    full_tokens_ratio: float | None = None  # Of its pool to the full-attention pool, if given.

    @property
    def window(self) -> int:
        return self.attention.window


class CachePool(NamedTuple):
    """A cache group, and the number of pages that each DP-attention rank has for it."""

    spec: CacheGroupSpec
    num_pages: int

    def page_numbers(self, attn_dp_rank: int) -> range:
        """One rank's pages. They are numbered through all ranks, after the null page."""
        first = attn_dp_rank * self.num_pages + 1
        return range(first, first + self.num_pages)


def cache_groups(
    spec: DecoderSpec, swa_full_tokens_ratio: float | None = None
) -> list[CacheGroupSpec]:
    """A decoder's groups. The first is full attention, even if no layer has that.

    The prefix cache, a draft model's KV and the routed experts all go by that group's pages.
    """
    full: list[CacheGroupSpec] = []
    others: list[CacheGroupSpec] = []
    for attention, layers in spec.attention_groups.items():
        if attention.window:
            others.append(
                SlidingWindowSpec(
                    attention=attention,
                    layers=tuple(layers),
                    full_tokens_ratio=swa_full_tokens_ratio,
                )
            )
        else:
            full.append(FullAttentionSpec(attention=attention, layers=tuple(layers)))
    if len(full) > 1:
        raise StartError("full-attention layers that differ from each other are not supported")
    if not full:
        attention = replace(others[0].attention, window=0)
        full.append(FullAttentionSpec(attention=attention, layers=()))
    return full + others
