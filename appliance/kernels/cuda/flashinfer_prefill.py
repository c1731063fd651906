"""FlashInfer's attention for long rows.

On Hopper it is a fifth faster over KV in one piece than over pages. Where that saves more than a
copy costs, each layer's KV is gathered first.
"""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.pdl import is_chained, wait
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE

_WORKSPACE_BYTES = 256 << 20
_SMALL_STEP_TOKENS = 4096  # Smaller steps are those of a small GPU, and get half of that.
_SPARE_BYTES = 1 << 20  # The kernels for Hopper take a workspace, and leave it unused.
_LEAST_READS = 2000  # Of a gathered key on average, by all its heads' queries.


class FlashInferPrefill:
    def __init__(self, queries: Tensor, spec: AttentionSpec, kv_dtype: torch.dtype) -> None:
        # Imported late, so that the Triton kernels can be tested where FlashInfer is missing.
        import flashinfer

        self._device, self._group = queries.device, spec.num_heads // spec.num_kv_heads
        self._options = {
            "num_qo_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "causal": True,
            "sm_scale": spec.scale,
            "q_data_type": queries.dtype,
            "kv_data_type": kv_dtype,
        }
        size = _WORKSPACE_BYTES // 2 if len(queries) < _SMALL_STEP_TOKENS else _WORKSPACE_BYTES
        space = torch.zeros(size, dtype=torch.uint8, device=self._device)
        self._ragged: Any = None
        self._gathered: tuple[Tensor, Tensor, Tensor] | None = None  # Locations, keys and values.
        # "auto" switches back end with the batch, and would compile one in the midst of serving.
        backend = "fa2"
        if torch.cuda.get_device_capability(self._device)[0] == 9 and kv_dtype == queries.dtype:
            backend, space, room = "fa3", space[:_SPARE_BYTES], space[_SPARE_BYTES:].view(kv_dtype)
            width = spec.num_kv_heads * spec.head_dim
            room = room[: len(room) - len(room) % (2 * width)]
            self._keys, self._values = room.view(2, -1, spec.num_kv_heads, spec.head_dim)
            self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(space, backend=backend)
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, backend=backend)

    def plan(self, counts: list[int], ends: list[int], pages: list[list[int]]) -> None:
        total, starts, self._gathered = sum(ends), [0, *accumulate(counts)], None
        pays = count_pairs(counts, ends) * self._group >= _LEAST_READS * total
        if self._ragged and pays and total <= len(self._keys):
            self._plan_ragged(starts, ends, pages)
            return
        tables = (
            starts,
            [0, *accumulate(map(len, pages))],
            list(chain.from_iterable(pages)),
            [(end - 1) % PAGE_SIZE + 1 for end in ends],
        )
        self._paged.plan(
            *(torch.tensor(table, dtype=torch.int32, pin_memory=True) for table in tables),
            page_size=PAGE_SIZE,
            **self._options,
        )

    def run(self, queries: Tensor, out: Tensor, kv: Tensor) -> None:
        if not self._gathered:
            self._paged.run(queries, kv.unbind(), out=out)
            return
        gather(kv, *self._gathered)
        self._ragged.run(queries, *self._gathered[1:], out=out)

    def _plan_ragged(self, starts: list[int], ends: list[int], pages: list[list[int]]) -> None:
        offsets = np.arange(PAGE_SIZE)
        locations = [
            (np.array(own)[:, None] * PAGE_SIZE + offsets).ravel()[:end]
            for own, end in zip(pages, ends, strict=True)
        ]
        bounds, total = np.array([starts, [0, *accumulate(ends)]], np.int32), sum(ends)
        words = upload(np.concatenate([*locations, *bounds]), self._device)
        where, *on_device = words.split_with_sizes([total, len(starts), len(starts)])
        self._gathered = where, self._keys[:total], self._values[:total]
        of_queries, of_keys = map(torch.from_numpy, bounds)
        self._ragged.plan(
            *on_device, qo_indptr_cpu=of_queries, kv_indptr_cpu=of_keys, **self._options
        )


def prompt_attention(
    queries: Tensor, spec: AttentionSpec, window: int, kv_dtype: torch.dtype
) -> FlashInferPrefill | None:
    is_plain = not (window or spec.softcap or spec.has_sinks or spec.mla)
    is_served = queries.is_cuda and is_plain and spec.head_dim in (64, 128, 256)
    return FlashInferPrefill(queries, spec, kv_dtype) if is_served else None


def count_pairs(counts: list[int], ends: list[int]) -> int:
    """Of a query and a key, for one head."""
    return sum(count * (end - count // 2) for count, end in zip(counts, ends, strict=True))


def gather(kv: Tensor, locations: Tensor, keys: Tensor, values: Tensor) -> None:
    width = keys.stride(0)
    block = triton.next_power_of_2(width)
    tokens = max(2048 // block, 1)
    _gather[(-(-len(locations) // tokens),)](
        kv, locations, keys, values, len(locations), kv.stride(0), width, block, tokens,
        launch_pdl=is_chained(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _gather(
    kv, locations, keys, values, count, part, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (token < count) & (column < WIDTH)
    location = tl.load(locations + token, mask=token < count, other=0).to(tl.int64)
    wait()
    key = tl.load(kv + location * WIDTH + column, mask=inside, other=0)
    value = tl.load(kv + part + location * WIDTH + column, mask=inside, other=0)
    # A row's last tile also holds values of the next row, and weighs them with 0. So one that is
    # not finite spoils its key instead, which only its own row sees.
    is_finite = tl.abs(value) < float("inf")
    tl.store(keys + token * WIDTH + column, tl.where(is_finite, key, float("nan")), mask=inside)
    tl.store(values + token * WIDTH + column, tl.where(is_finite, value, 0), mask=inside)
