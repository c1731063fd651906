from itertools import accumulate, chain

import torch
from torch import Tensor

from appliance.kernels.cuda.decode import attend_short
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE

_WORKSPACE_BYTES = 256 << 20


class PagedAttention:
    """Short rows go to our Triton kernel, and long ones to FlashInfer."""

    def __init__(self, slots: Slots, batch: Batch, kv: Tensor) -> None:
        # Imported late, so that the Triton kernels can be tested where FlashInfer is missing.
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        device = batch.queries.device
        self._slots = slots
        self._batch = batch
        self._kv_heads = kv.shape[-2]
        self._kv_dtype = kv.dtype
        self._short_rows = 0
        self._long: tuple[Tensor, Tensor] | None = None  # Their queries, and their output.
        is_hopper = torch.cuda.get_device_capability(device)[0] == 9
        # "auto" switches back end with the batch, and would compile one in the midst of serving.
        self._prompts = BatchPrefillWithPagedKVCacheWrapper(
            torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device),
            kv_layout="NHD",
            backend="fa3" if is_hopper and kv.dtype == batch.queries.dtype else "fa2",
        )

    def plan(
        self, short_rows: int, counts: list[int], ends: list[int], pages: list[list[int]]
    ) -> None:
        self._short_rows, self._long = short_rows, None
        if not counts:
            return
        queries, tokens = self._batch.queries, slice(short_rows, short_rows + sum(counts))
        self._long = queries[tokens], self._batch.attended[tokens]
        self._prompts.plan(
            _pinned([0, *accumulate(counts)]),
            _pinned([0, *accumulate(map(len, pages))]),
            _pinned(list(chain.from_iterable(pages))),
            _pinned([(end - 1) % PAGE_SIZE + 1 for end in ends]),
            num_qo_heads=queries.shape[1],
            num_kv_heads=self._kv_heads,
            head_dim_qk=queries.shape[2],
            page_size=PAGE_SIZE,
            causal=True,
            q_data_type=queries.dtype,
            kv_data_type=self._kv_dtype,
        )

    def run(self, kv: Tensor) -> None:
        if self._short_rows:
            attend_short(self._short_rows, self._slots, self._batch, kv)
        if self._long:
            queries, out = self._long
            self._prompts.run(queries, kv.unbind(), out=out)


def _pinned(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, pin_memory=True)
