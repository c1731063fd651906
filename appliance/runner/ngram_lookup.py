"""Looks up the n-gram embeddings of a step's tokens, before its forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.kernels.buffers import PagedBatch
from appliance.layers.ngram_embedding import NgramEmbedding


class NgramLookup:
    """Runs on rank 0, the only rank that has the tables and the sequences' tokens."""

    def __init__(self, tables: Sequence[NgramEmbedding], group: PagedBatch, out: Tensor) -> None:
        """`out` is [max tokens, tables, size]."""
        self._tables = tables
        self._tokens = group.slots.tokens
        self._batch = group.batch
        self._out = out
        self._indices = torch.arange(len(out), dtype=torch.int32, device=out.device)
        self._lags = torch.arange(tables[0].order, device=out.device)

    def run(self, num_rows: int, num_tokens: int) -> None:
        """Both numbers include padding."""
        batch = self._batch
        rows = torch.searchsorted(batch.last[:num_rows], self._indices[:num_tokens])
        positions = batch.positions[:num_tokens, None] - self._lags
        history = self._tokens[batch.slots[rows][:, None], positions.clamp(min=0)]
        history.masked_fill_(positions < 0, -1)
        for column, table in enumerate(self._tables):
            self._out[:num_tokens, column] = table.forward(history)
