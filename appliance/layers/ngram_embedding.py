"""The hashed table of n-gram embeddings. It takes tens of GB, and so lies in host memory."""

import torch
from torch import Tensor

from appliance.config.streams import NgramSpec
from appliance.kernels.interface import FP8
from appliance.layers.parameters import Declaration, Parameters

TABLE = "ngram_embedding"


class NgramEmbedding:
    """Looks up the n-grams that end at each token. Rank 0 holds all of the table."""

    def __init__(self, spec: NgramSpec, params: Parameters) -> None:
        shape = spec.num_rows, spec.size // len(spec.head_rows)
        # Linear methods hold FP8 codes as bytes too.
        self._table = params.allocate_on_host(shape, torch.uint8 if spec.is_fp8 else params.dtype)
        for index, rows in enumerate(self._table.split(spec.shard_rows)):
            params.register(Declaration(f"{TABLE}.shard_{index}.weight", rows.shape), rows)
        self._scale = params.add(f"{TABLE}.weight_scale", 1) if spec.is_fp8 else None
        self.order = len(spec.multipliers)
        self._boundary_id = spec.boundary_id
        self._multipliers = torch.tensor(spec.multipliers, device=params.device)
        by_order = self.order - 1, -1
        self._head_rows = torch.tensor(spec.head_rows, device=params.device).view(by_order)
        self._head_offsets = torch.tensor(spec.head_offsets, device=params.device).view(by_order)

    def forward(self, history: Tensor) -> Tensor:
        """`history` is [tokens, order]: each token's id and then earlier ones, or -1 for none."""
        earlier = history[:, 1:]
        is_cut_off = ((earlier < 0) | (earlier == self._boundary_id)).cumsum(1) > 0
        ids = torch.cat([history[:, :1], earlier.masked_fill(is_cut_off, self._boundary_id)], dim=1)
        terms = (ids * self._multipliers).unbind(1)
        hashes = [terms[0]]
        for term in terms[1:]:
            hashes.append(hashes[-1] ^ term)
        rows = torch.stack(hashes[1:], dim=1)[:, :, None] % self._head_rows + self._head_offsets
        embeddings = self._table.index_select(0, rows.flatten()).view(len(history), -1)
        if self._scale is None:
            return embeddings
        return embeddings.view(FP8).to(self._scale.dtype) * self._scale
