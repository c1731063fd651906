"""A model's KV on the device: a pool for the layers that keep all, and one for those that slide."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import (
    Attention,
    AttentionGraphKey,
    Batch,
    Kernels,
    LayerCache,
    Slots,
)
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE, Plan
from appliance.runner.memory import zeros

_COPY_PAGES = 32  # A copy passes through a buffer of this many pages, in all layers.


class Paging(NamedTuple):
    """One numbering of pages: its page tables, and where the step's tokens lie in them."""

    slots: Slots
    batch: Batch
    pages: int


class KvCache:
    """A pool is [layers, parts, the null page and the others, PAGE_SIZE, kv_heads, head_dim]."""

    def __init__(
        self,
        spec: DecoderSpec,
        sinks: Sequence[Tensor | None],
        kernels: Kernels,
        dtype: torch.dtype,
        pagings: Sequence[Paging],
        first: int = 0,
    ) -> None:
        """A layer for each of `sinks`, from the model's `first` on.

        Windowed layers take the last of `pagings`, and the others the first.
        """
        attention, places = spec.layers[0].mixer, dict[int, tuple[LayerCache, Attention]]()
        self.batch, self.pools = pagings[0].batch, list[Tensor]()
        self._sinks = sinks
        self._attentions: list[Attention] = []
        for (slots, batch, pages), slides in (pagings[0], False), (pagings[-1], True):
            layers = [
                i for i in range(len(sinks)) if bool(spec.layers[first + i].mixer.window) == slides
            ]
            page = PAGE_SIZE, attention.num_kv_heads, attention.head_dim
            shape = len(layers), attention.kv_parts, pages + 1, *page
            self.pools.append(pool := zeros(shape, dtype, batch.ids.device))
            if layers:
                own = kernels.attention(slots, batch, attention, spec.window * slides, dtype)
                self._attentions.append(own)
                places |= {
                    layer: (LayerCache(batch, pool[i]), own) for i, layer in enumerate(layers)
                }
        self._places = [places[layer] for layer in range(len(sinks))]
        self.layer_caches = [site for site, _ in self._places]

    def plan(self, plan: Plan, short_rows: int) -> AttentionGraphKey | None:
        """`short_rows` may include padding."""
        long = plan.counts[short_rows:], plan.ends[short_rows:], plan.prefill_pages
        each = [attention.plan(short_rows, *long, plan.prefixes) for attention in self._attentions]
        return None if None in each else tuple(chain.from_iterable(filter(None, each)))

    def attend(self, layer: int) -> None:
        site, attention = self._places[layer]
        attention.run(site.kv, self._sinks[layer])


def copy_pages(pools: Sequence[Tensor], copies: list[tuple[int, int]]) -> None:
    """In the plan's order: a page may be a source first, and then be evicted to be a target."""
    for start in range(0, len(copies) if pools else 0, _COPY_PAGES):
        sources, targets = upload(copies[start : start + _COPY_PAGES], pools[0].device).T
        for pool in pools:
            pool[:, :, targets] = pool[:, :, sources]


def head_buffers(
    spec: DecoderSpec, tokens: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Those of a `Batch`."""
    attention = spec.layers[0].mixer
    heads = tokens, attention.num_heads
    return {
        "queries": zeros((*heads, attention.head_dim), dtype, device),
        "attended": zeros((*heads, attention.value_dim), dtype, device),
    }
