"""Launches the kernels of indexed attention. Their tiles have not been tuned on any GPU."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.indexed.selection import score_blocks_kernel, select_blocks_kernel
from appliance.kernels.cuda.indexed.sparse_attention import sparse_attention_kernel
from appliance.kernels.cuda.indexed.tokens import Tokens
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import (
    MAX_INDEX_SCORES,
    AttentionGraphKey,
    Batch,
    IndexCache,
    Slots,
)
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE, Prefix, cdiv

_MIN_DOT_SIZE = 16
_KEYS_PER_TILE = 32
_SCORES_PER_TILE = 2048
_SCORING_PROGRAMS = 512  # A few tokens divide their blocks among about so many.


class TritonIndexedAttention:
    """The GPU's `IndexedAttention`. Each token is a program, in a prefill too."""

    def __init__(self, slots: Slots, batch: Batch, spec: AttentionSpec) -> None:
        assert spec.indexer
        self._batch = batch
        self._spec = spec
        self._indexer = spec.indexer
        self._max_length = slots.pages.shape[1] * PAGE_SIZE
        self._decode_tokens = Tokens(
            rows=torch.arange(len(batch.ends), dtype=torch.int32, device=batch.ends.device),
            slots=batch.slots,
            ends=batch.ends,
            positions=batch.positions,
            pages=slots.pages,
            stride_pages=slots.pages.stride(0),
            BLOCK_SIZE=tl.constexpr(spec.indexer.block_size),
            NUM_BLOCKS=tl.constexpr(spec.indexer.num_blocks),
        )
        # The decodes, and any prefills: which tokens they are, and a bound on their lengths.
        self._parts: list[tuple[Tokens, range, int]] = []

    def plan(
        self,
        num_decode_rows: int,
        counts: list[int],
        ends: list[int],
        pages: list[list[int]],
        prefixes: list[Prefix],
        *,
        looks_ahead: bool = False,
    ) -> AttentionGraphKey | None:
        self._parts = [(self._decode_tokens, range(num_decode_rows), self._max_length)]
        if not counts:
            return ()
        query_lens = [1] * num_decode_rows + counts
        rows = np.repeat(np.arange(len(query_lens), dtype=np.int32), query_lens)
        tokens = self._decode_tokens._replace(rows=upload(rows, self._batch.ends.device))
        self._parts.append((tokens, range(num_decode_rows, len(rows)), max(ends)))
        return None

    def run(self, kv: Tensor, index: IndexCache) -> None:
        for tokens, span, max_length in self._parts:
            max_blocks = cdiv(max_length, self._indexer.block_size)
            per_launch = max(MAX_INDEX_SCORES // max_blocks, 1)
            for start in range(0, len(span), per_launch):
                some = span[start : start + per_launch]
                self._attend(tokens, some, kv, self._select(tokens, some, max_blocks, index))

    def _select(self, tokens: Tokens, span: range, max_blocks: int, index: IndexCache) -> Tensor:
        indexer = self._indexer
        selected = tokens.rows.new_empty(len(span), indexer.num_blocks)
        if max_blocks <= indexer.num_blocks:
            return selected
        scores = selected.new_empty(len(span), max_blocks, dtype=torch.float32)
        score_blocks_kernel[(len(span), cdiv(_SCORING_PROGRAMS, len(span)))](
            tokens,
            index.queries,
            index.keys,
            scores,
            span.start,
            max_blocks,
            NUM_HEADS=indexer.num_heads,
            HEAD_DIM=indexer.head_dim,
            BLOCK_H=_dot_size(indexer.num_heads),
            BLOCK_D=_dot_size(indexer.head_dim),
            BLOCK_N=_KEYS_PER_TILE,
            num_stages=2,
        )
        select_blocks_kernel[(len(span),)](
            tokens, scores, selected, span.start, max_blocks, BLOCK_N=_SCORES_PER_TILE
        )
        return selected

    def _attend(self, tokens: Tokens, span: range, kv: Tensor, selected: Tensor) -> None:
        spec = self._spec
        sparse_attention_kernel[(len(span), spec.num_kv_heads)](
            tokens,
            self._batch.queries,
            kv[0],
            kv[1],
            selected,
            self._batch.attended,
            span.start,
            SCALE=spec.scale or spec.head_dim**-0.5,
            NUM_HEADS=spec.num_heads,
            NUM_KV_HEADS=spec.num_kv_heads,
            HEAD_DIM=spec.head_dim,
            BLOCK_H=_dot_size(spec.num_heads // spec.num_kv_heads),
            BLOCK_D=_dot_size(spec.head_dim),
            BLOCK_N=_KEYS_PER_TILE,
            num_stages=2,
        )


def _dot_size(size: int) -> int:
    return max(next_power_of_2(size), _MIN_DOT_SIZE)
