"""The repetition, frequency and presence penalties, in one kernel that reads the slots' tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots


def penalize(logits: Tensor, slots: Slots, batch: Batch) -> None:
    marks = logits.new_empty(logits.shape, dtype=torch.int32)
    _penalize_kernel[(len(logits),)](
        logits,
        marks,
        batch.slots,
        batch.ends,
        slots.tokens,
        slots.output_start,
        slots.repetition_start,
        slots.repetition_penalty,
        slots.frequency_penalty,
        slots.presence_penalty,
        logits.stride(0),
        slots.tokens.stride(0),
        VOCAB_SIZE=logits.shape[1],
        BLOCK_T=2048,
        num_warps=16,
    )


@triton.jit(do_not_specialize=["stride_slot_tokens"])
def _penalize_kernel(
    logits_ptr,
    marks_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    slot_tokens_ptr,
    output_start_ptr,
    repetition_start_ptr,
    repetition_ptr,
    frequency_ptr,
    presence_ptr,
    stride_logits,
    stride_slot_tokens,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Penalizes the tokens that a row has had. Its cost goes by those, and not by the vocabulary.

    Each such token is marked with 1, plus its count in the output. One of its occurrences then
    takes the mark away, and changes the logit.

    Grid: (rows,)

    logits:              [rows, VOCAB_SIZE]
    marks:               [rows, VOCAB_SIZE], which may hold anything.
    row_slots, seq_lens: [rows]
    slot_tokens:         [slots, max length + 1]

    The other tensors are fields of `Slots`.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(row_slots_ptr + row)
    end = tl.load(seq_lens_ptr + row)
    repetition = tl.load(repetition_ptr + slot)
    frequency = tl.load(frequency_ptr + slot)
    presence = tl.load(presence_ptr + slot)
    output_start = tl.load(output_start_ptr + slot)
    first = tl.where((frequency != 0) | (presence != 0), output_start, end)
    first = tl.where(repetition != 1, tl.load(repetition_start_ptr + slot), first)
    tokens_ptr = slot_tokens_ptr + slot * stride_slot_tokens
    marks_ptr += row * VOCAB_SIZE
    logits_ptr += row * stride_logits

    for start in range(first, end, BLOCK_T):
        tokens, mask = _load_tokens(tokens_ptr, start, end, VOCAB_SIZE, BLOCK_T)
        tl.store(marks_ptr + tokens, 1, mask=mask)
    tl.debug_barrier()
    for start in range(tl.maximum(first, output_start), end, BLOCK_T):
        tokens, mask = _load_tokens(tokens_ptr, start, end, VOCAB_SIZE, BLOCK_T)
        tl.atomic_add(marks_ptr + tokens, 1, mask=mask, sem="relaxed", scope="cta")
    tl.debug_barrier()
    for start in range(first, end, BLOCK_T):
        tokens, mask = _load_tokens(tokens_ptr, start, end, VOCAB_SIZE, BLOCK_T)
        marks = tl.atomic_xchg(marks_ptr + tokens, 0, mask=mask, sem="relaxed", scope="cta")
        mask &= marks > 0
        logits = tl.load(logits_ptr + tokens, mask=mask, other=0)
        logits = tl.where(logits > 0, logits / repetition, logits * repetition)
        logits -= frequency * (marks - 1) + tl.where(marks > 1, presence, 0)
        tl.store(logits_ptr + tokens, logits, mask=mask)


@triton.jit
def _load_tokens(tokens_ptr, start, end, VOCAB_SIZE: tl.constexpr, BLOCK_T: tl.constexpr):
    """Returns a block of a slot's tokens, and the mask of those that have a logit."""
    positions = start + tl.arange(0, BLOCK_T)
    tokens = tl.load(tokens_ptr + positions, mask=positions < end, other=-1)
    return tokens, (tokens >= 0) & (tokens < VOCAB_SIZE)
