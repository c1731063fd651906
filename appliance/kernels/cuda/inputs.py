"""Builds a step's token ids, positions and KV locations from the slots' state on the device."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE


def prepare_inputs(layout: Tensor, rows: int, slots: Slots, batch: Batch) -> None:
    _prepare_inputs_kernel[(rows,)](
        layout,
        rows,
        slots.tokens,
        slots.pages,
        slots.computed,
        batch.slots,
        batch.ends,
        batch.last,
        batch.ids,
        batch.positions,
        batch.locations,
        slots.tokens.stride(0),
        slots.pages.stride(0),
        PAGE_SIZE=PAGE_SIZE,
        BLOCK_T=256,
        num_warps=1,  # So that no thread reads `computed` after another has advanced it.
    )


@triton.jit(do_not_specialize=["num_rows", "stride_slot_tokens", "stride_page_table"])
def _prepare_inputs_kernel(
    layout_ptr,
    num_rows,
    slot_tokens_ptr,
    page_table_ptr,
    num_computed_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    last_token_ptr,
    input_ids_ptr,
    positions_ptr,
    locations_ptr,
    stride_slot_tokens,
    stride_page_table,
    PAGE_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Fills a row's part of the batch, and advances its slot's count of computed tokens.

    A padding row gets zeros throughout, so its KV goes to the null page.

    Grid: (num_rows,)

    layout:                          each row's slot, then num_rows + 1 offsets of their tokens.
    slot_tokens:                     [slots, max length + 1]
    page_table:                      [slots, max pages]
    num_computed:                    [slots]
    row_slots, seq_lens, last_token: [num_rows], written.
    input_ids, positions, locations: [tokens], written.
    """
    row = tl.program_id(0)
    slot = tl.load(layout_ptr + row)
    first_token = tl.load(layout_ptr + num_rows + row)
    num_tokens = tl.load(layout_ptr + num_rows + row + 1) - first_token
    is_real = slot >= 0
    slot = tl.maximum(slot, 0)
    num_computed = tl.load(num_computed_ptr + slot, mask=is_real, other=0)
    for start in range(0, num_tokens, BLOCK_T):
        offs_t = start + tl.arange(0, BLOCK_T)
        mask = offs_t < num_tokens
        positions = tl.where(is_real, num_computed + offs_t, 0)
        load_mask = mask & is_real
        id_ptrs = slot_tokens_ptr + slot * stride_slot_tokens + positions
        ids = tl.load(id_ptrs, mask=load_mask, other=0)
        page_ptrs = page_table_ptr + slot * stride_page_table + positions // PAGE_SIZE
        pages = tl.load(page_ptrs, mask=load_mask, other=0)
        tl.store(input_ids_ptr + first_token + offs_t, ids, mask=mask)
        tl.store(positions_ptr + first_token + offs_t, positions, mask=mask)
        location_ptrs = locations_ptr + first_token + offs_t
        tl.store(location_ptrs, pages * PAGE_SIZE + positions % PAGE_SIZE, mask=mask)
    tl.store(num_computed_ptr + slot, num_computed + num_tokens, mask=is_real)
    tl.store(row_slots_ptr + row, slot)
    tl.store(seq_lens_ptr + row, tl.where(is_real, num_computed + num_tokens, 0))
    tl.store(last_token_ptr + row, first_token + num_tokens - 1)
