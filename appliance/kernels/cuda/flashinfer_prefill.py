"""Prefill attention by FlashInfer.

On Hopper its ragged kernel, over KV in one piece, is a fifth faster than its paged one. Where that
saves more than a copy costs, each layer's KV is gathered first.
"""

from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.pdl import pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import HOPPER
from appliance.kernels.device_profile import device_profile
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE, cdiv

_HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20
_SMALL_STEP_TOKENS = 4096  # Smaller steps are those of a small GPU, and get half the workspace.
# The FA3 kernels take a workspace and leave it unused, so the rest of ours holds gathered KV.
_FA3_WORKSPACE_BYTES = 1 << 20
_GATHER_ELEMENTS_PER_PROGRAM = 2048


class PrefillRows(NamedTuple):
    """The rows of a step that are prefilled."""

    query_lens: list[int]
    seq_lens: list[int]  # After the step.
    pages: list[list[int]]

    def num_query_key_pairs(self) -> int:
        """Returns the scores that causal attention computes for one head."""
        lens = zip(self.query_lens, self.seq_lens, strict=True)
        return sum(query_len * (seq_len - query_len // 2) for query_len, seq_len in lens)


class _RaggedKV(NamedTuple):
    """The cache locations that a step gathers in each layer, and the buffers that they go to."""

    locations: Tensor
    keys: Tensor
    values: Tensor


class FlashInferPrefill:
    """FlashInfer's paged and ragged prefill wrappers, of which each step's plan chooses one."""

    def __init__(self, queries: Tensor, spec: AttentionSpec, kv_dtype: torch.dtype) -> None:
        # Imported late, so that the Triton kernels can be tested where FlashInfer is missing.
        import flashinfer

        self._device = queries.device
        self._group_size = spec.num_heads // spec.num_kv_heads
        self._ragged_min_reads = device_profile(self._device).ragged_kv_min_reads
        self._plan_options = {
            "num_qo_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "causal": True,
            "sm_scale": spec.scale,
            "q_data_type": queries.dtype,
            "kv_data_type": kv_dtype,
        }
        self._ragged: Any = None
        self._ragged_kv: _RaggedKV | None = None

        is_small_gpu = len(queries) < _SMALL_STEP_TOKENS
        workspace_bytes = _WORKSPACE_BYTES // 2 if is_small_gpu else _WORKSPACE_BYTES
        workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device=self._device)
        # "auto" switches backend with the batch, and would compile one in the midst of serving.
        backend = "fa2"
        is_hopper = torch.cuda.get_device_capability(self._device)[0] == HOPPER
        if is_hopper and kv_dtype == queries.dtype:
            backend = "fa3"
            allocation = workspace
            workspace = allocation[:_FA3_WORKSPACE_BYTES]
            spare = allocation[_FA3_WORKSPACE_BYTES:].view(kv_dtype)
            elements_per_token = 2 * spec.num_kv_heads * spec.head_dim
            spare = spare[: len(spare) - len(spare) % elements_per_token]
            self._key_buffer, self._value_buffer = spare.view(
                2, -1, spec.num_kv_heads, spec.head_dim
            )
            self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
                workspace, backend=backend
            )
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)

    def plan(self, rows: PrefillRows) -> None:
        """Prepares a step, for all its layers."""
        self._ragged_kv = None
        num_keys = sum(rows.seq_lens)
        num_key_reads = rows.num_query_key_pairs() * self._group_size
        gathering_pays = num_key_reads >= self._ragged_min_reads * num_keys
        if self._ragged and gathering_pays and num_keys <= len(self._key_buffer):
            self._plan_ragged(rows)
        else:
            self._plan_paged(rows)

    def run(self, queries: Tensor, out: Tensor, kv: Tensor) -> None:
        """Attends for the planned rows, in one layer."""
        if not self._ragged_kv:
            self._paged.run(queries, kv.unbind(), out=out)
            return
        locations, keys, values = self._ragged_kv
        gather_kv(kv, locations, keys, values)
        self._ragged.run(queries, keys, values, out=out)

    def _plan_paged(self, rows: PrefillRows) -> None:
        qo_indptr = [0, *accumulate(rows.query_lens)]
        kv_indptr = [0, *accumulate(map(len, rows.pages))]
        kv_indices = list(chain.from_iterable(rows.pages))
        last_page_lens = [(seq_len - 1) % PAGE_SIZE + 1 for seq_len in rows.seq_lens]
        tables = [
            torch.tensor(table, dtype=torch.int32, pin_memory=True)
            for table in (qo_indptr, kv_indptr, kv_indices, last_page_lens)
        ]
        self._paged.plan(*tables, page_size=PAGE_SIZE, **self._plan_options)

    def _plan_ragged(self, rows: PrefillRows) -> None:
        offsets_in_page = np.arange(PAGE_SIZE)
        row_locations = [
            (np.array(pages)[:, None] * PAGE_SIZE + offsets_in_page).ravel()[:seq_len]
            for pages, seq_len in zip(rows.pages, rows.seq_lens, strict=True)
        ]
        qo_indptr_cpu, kv_indptr_cpu = np.array(
            [[0, *accumulate(rows.query_lens)], [0, *accumulate(rows.seq_lens)]], np.int32
        )
        num_keys = sum(rows.seq_lens)
        # One upload for all three.
        packed = upload(
            np.concatenate([*row_locations, qo_indptr_cpu, kv_indptr_cpu]), self._device
        )
        locations, qo_indptr, kv_indptr = packed.split_with_sizes(
            [num_keys, len(qo_indptr_cpu), len(kv_indptr_cpu)]
        )
        self._ragged_kv = _RaggedKV(
            locations, keys=self._key_buffer[:num_keys], values=self._value_buffer[:num_keys]
        )
        self._ragged.plan(
            qo_indptr,
            kv_indptr,
            qo_indptr_cpu=torch.from_numpy(qo_indptr_cpu),
            kv_indptr_cpu=torch.from_numpy(kv_indptr_cpu),
            **self._plan_options,
        )


def create_flashinfer_prefill(
    queries: Tensor, spec: AttentionSpec, window: int, kv_dtype: torch.dtype
) -> FlashInferPrefill | None:
    """Returns FlashInfer's prefill, or None for a kind of attention that only Triton computes."""
    is_plain = not (window or spec.softcap or spec.has_sinks or spec.mla)
    if queries.is_cuda and is_plain and spec.head_dim in _HEAD_DIMS:
        return FlashInferPrefill(queries, spec, kv_dtype)
    return None


def gather_kv(kv: Tensor, locations: Tensor, keys: Tensor, values: Tensor) -> None:
    """Copies the KV at `locations` of a layer's cache into `keys` and `values`."""
    num_tokens = len(locations)
    width = keys.stride(0)
    block_d = next_power_of_2(width)
    block_t = max(_GATHER_ELEMENTS_PER_PROGRAM // block_d, 1)
    _gather_kv_kernel[(cdiv(num_tokens, block_t),)](
        kv,
        locations,
        keys,
        values,
        num_tokens,
        kv.stride(0),
        WIDTH=width,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        launch_pdl=supports_pdl(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _gather_kv_kernel(
    kv_cache_ptr,
    locations_ptr,
    k_out_ptr,
    v_out_ptr,
    num_tokens,
    stride_kv,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Copies paged KV into contiguous keys and values.

    Grid: (blocks of BLOCK_T tokens,)

    kv_cache:     [2, locations, WIDTH], where WIDTH is KV heads * head_dim.
    locations:    [num_tokens]
    k_out, v_out: [num_tokens, WIDTH]
    """
    offs_t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = (offs_t < num_tokens) & (offs_d < WIDTH)
    locations = tl.load(locations_ptr + offs_t, mask=offs_t < num_tokens, other=0).to(tl.int64)
    pdl_wait()
    k = tl.load(kv_cache_ptr + locations * WIDTH + offs_d, mask=mask, other=0)
    v = tl.load(kv_cache_ptr + stride_kv + locations * WIDTH + offs_d, mask=mask, other=0)
    # FlashInfer's last tile of a row also holds values of the next row, and weighs them with 0. A
    # value that is not finite would spoil that row too. So it becomes 0, and its key becomes NaN,
    # which only its own row sees.
    is_finite = tl.abs(v) < float("inf")
    tl.store(k_out_ptr + offs_t * WIDTH + offs_d, tl.where(is_finite, k, float("nan")), mask=mask)
    tl.store(v_out_ptr + offs_t * WIDTH + offs_d, tl.where(is_finite, v, 0), mask=mask)
