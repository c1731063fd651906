"""Puts draft tokens into a step's batch, and verifies them, in one launch each."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import NO_TOKEN, PAGE_SIZE, REJECTED


def place_drafts(drafts: Tensor, slots: Slots, batch: Batch) -> None:
    _place_drafts_kernel[(len(drafts),)](
        drafts,
        slots.tokens,
        slots.pages,
        batch.slots,
        batch.ends,
        batch.ids,
        batch.positions,
        batch.locations,
        drafts.stride(0),
        slots.tokens.stride(0),
        slots.pages.stride(0),
        NO_TOKEN=NO_TOKEN,
        PAGE_SIZE=PAGE_SIZE,
        num_warps=1,
    )


def accept_drafts(drafts: Tensor, sampled: Tensor, slots: Slots, batch: Batch) -> None:
    _accept_drafts_kernel[(len(drafts),)](
        drafts,
        sampled,
        slots.computed,
        batch.slots,
        batch.ids,
        drafts.stride(0),
        NO_TOKEN=NO_TOKEN,
        REJECTED=REJECTED,
        num_warps=1,  # So that no thread reads a value after another has changed it.
    )


@triton.jit(do_not_specialize=["stride_drafts", "stride_slot_tokens", "stride_page_table"])
def _place_drafts_kernel(
    drafts_ptr,
    slot_tokens_ptr,
    page_table_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    input_ids_ptr,
    positions_ptr,
    locations_ptr,
    stride_drafts,
    stride_slot_tokens,
    stride_page_table,
    NO_TOKEN: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
):
    """Fills the rows of one sequence's drafts.

    Grid: (sequences,)

    drafts: [sequences, 2 + most drafts], as in `Kernels.place_drafts`.

    The other tensors are those of `_prepare_inputs_kernel`. Each row has one token.
    """
    entry_ptr = drafts_ptr + tl.program_id(0) * stride_drafts
    decode_row = tl.load(entry_ptr)
    slot = tl.load(row_slots_ptr + decode_row)
    decode_position = tl.load(positions_ptr + decode_row)
    for index in range(tl.load(entry_ptr + 1)):
        row = decode_row + 1 + index
        position = decode_position + 1 + index
        token_ptr = slot_tokens_ptr + slot * stride_slot_tokens + position
        planned = tl.load(entry_ptr + 2 + index)
        token = tl.where(planned == NO_TOKEN, tl.load(token_ptr), planned)
        page = tl.load(page_table_ptr + slot * stride_page_table + position // PAGE_SIZE)
        tl.store(token_ptr, token)
        tl.store(input_ids_ptr + row, token)
        tl.store(row_slots_ptr + row, slot)
        tl.store(seq_lens_ptr + row, position + 1)
        tl.store(positions_ptr + row, position)
        tl.store(locations_ptr + row, page * PAGE_SIZE + position % PAGE_SIZE)


@triton.jit(do_not_specialize=["stride_drafts"])
def _accept_drafts_kernel(
    drafts_ptr,
    sampled_ptr,
    num_computed_ptr,
    row_slots_ptr,
    input_ids_ptr,
    stride_drafts,
    NO_TOKEN: tl.constexpr,
    REJECTED: tl.constexpr,
):
    """Verifies one sequence's drafts in turn.

    Grid: (sequences,)

    sampled: [rows], changed. No token equals REJECTED, so all drafts after that are rejected too.
    """
    entry_ptr = drafts_ptr + tl.program_id(0) * stride_drafts
    decode_row = tl.load(entry_ptr)
    computed_ptr = num_computed_ptr + tl.load(row_slots_ptr + decode_row)
    num_computed = tl.load(computed_ptr)
    previous = tl.load(sampled_ptr + decode_row)
    for index in range(tl.load(entry_ptr + 1)):
        row = decode_row + 1 + index
        own = tl.load(sampled_ptr + row)
        is_accepted = (tl.load(input_ids_ptr + row) == previous) & (own != NO_TOKEN)
        previous = tl.where(is_accepted, own, REJECTED)
        tl.store(sampled_ptr + row, previous)
        num_computed += is_accepted.to(tl.int32)
    tl.store(computed_ptr, num_computed)
