"""Prefill attention by FlashInfer, for the GPUs and KV formats that `hopper_prefill.py` leaves."""

from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.protocol.plan import PAGE_SIZE

_HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20
_SMALL_STEP_TOKENS = 4096  # Smaller steps are those of a small GPU, and get half the workspace.


class PrefillRows(NamedTuple):
    """The rows of a step that are prefilled."""

    query_lens: list[int]
    seq_lens: list[int]  # After the step.
    pages: list[list[int]]

    def num_query_key_pairs(self) -> int:
        """Returns the scores that causal attention computes for one head."""
        lens = zip(self.query_lens, self.seq_lens, strict=True)
        return sum(query_len * (seq_len - query_len // 2) for query_len, seq_len in lens)


class FlashInferPrefill:
    """FlashInfer's prefill over paged KV."""

    def __init__(self, queries: Tensor, spec: AttentionSpec, kv_dtype: torch.dtype) -> None:
        # Imported late, so that the Triton kernels can be tested where FlashInfer is missing.
        import flashinfer

        self._plan_options = {
            "num_qo_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "causal": True,
            "sm_scale": spec.scale,
            "q_data_type": queries.dtype,
            "kv_data_type": kv_dtype,
        }
        is_small_gpu = len(queries) < _SMALL_STEP_TOKENS
        workspace_bytes = _WORKSPACE_BYTES // 2 if is_small_gpu else _WORKSPACE_BYTES
        workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device=queries.device)
        # "auto" switches backend with the batch, and would compile one in the midst of serving.
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")

    def plan(self, rows: PrefillRows) -> None:
        """Prepares a step, for all its layers."""
        qo_indptr = [0, *accumulate(rows.query_lens)]
        kv_indptr = [0, *accumulate(map(len, rows.pages))]
        kv_indices = list(chain.from_iterable(rows.pages))
        last_page_lens = [(seq_len - 1) % PAGE_SIZE + 1 for seq_len in rows.seq_lens]
        tables = [
            torch.tensor(table, dtype=torch.int32, pin_memory=True)
            for table in (qo_indptr, kv_indptr, kv_indices, last_page_lens)
        ]
        self._paged.plan(*tables, page_size=PAGE_SIZE, **self._plan_options)

    def run(self, queries: Tensor, out: Tensor, kv: Tensor) -> None:
        """Attends for the planned rows, in one layer."""
        self._paged.run(queries, kv.unbind(), out=out)


def create_flashinfer_prefill(
    queries: Tensor, spec: AttentionSpec, window: int, kv_dtype: torch.dtype
) -> FlashInferPrefill | None:
    """Returns FlashInfer's prefill, or None for a kind of attention that only Triton computes."""
    is_plain = not (window or spec.softcap or spec.has_sinks or spec.mla)
    if queries.is_cuda and is_plain and spec.head_dim in _HEAD_DIMS:
        return FlashInferPrefill(queries, spec, kv_dtype)
    return None
