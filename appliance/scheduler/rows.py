"""Lays out the sequences that a step serves as the rows of its plan."""

from typing import NamedTuple

from appliance.protocol.plan import ConstrainedRow, Plan, Snapshot, Span, pages_for
from appliance.scheduler.sequence import Sequence

# The sequence of each row. A draft token's row has None, and belongs to the sequence before it.
Rows = list[Sequence | None]


class Chunk(NamedTuple):
    """The part of a prompt that one step computes. The sequence counts it as scheduled."""

    sequence: Sequence
    num_tokens: int


def lay_out_rows(
    plan: Plan, decodes: list[Sequence], drafts: dict[Sequence, list[int]], chunks: list[Chunk]
) -> Rows:
    """Fills in the plan's rows, in the order that `Plan` describes."""
    rows: Rows = []
    if drafts:
        for sequence in decodes:
            tokens = drafts.get(sequence, [])
            _add_decode(plan, sequence, tokens)
            rows += [sequence, *[None] * len(tokens)]
    else:
        rows += decodes
        plan.slots = [sequence.slot for sequence in decodes]
        plan.seq_lens = [sequence.num_scheduled_tokens for sequence in decodes]
    plan.query_lens = [1] * len(rows)
    plan.num_decode_rows = len(rows)
    for chunk in sorted(chunks, key=lambda chunk: chunk.num_tokens > 1):
        _add_chunk(plan, chunk)
        rows.append(chunk.sequence)
    _add_requested_details(plan, rows)
    return rows


def _add_decode(plan: Plan, sequence: Sequence, drafts: list[int]) -> None:
    if drafts:
        plan.draft_tokens[len(plan.slots)] = drafts
    end = sequence.num_scheduled_tokens
    plan.slots += [sequence.slot] * (1 + len(drafts))
    plan.seq_lens += range(end - len(drafts), end + 1)


def _add_chunk(plan: Plan, chunk: Chunk) -> None:
    sequence = chunk.sequence
    end = sequence.num_scheduled_tokens
    logprobs_end = min(end, sequence.prompt_logprobs_end)
    if sequence.next_prompt_logprob < logprobs_end:
        span = Span(len(plan.slots), sequence.next_prompt_logprob, logprobs_end)
        plan.prompt_logprob_spans.append(span)
        sequence.next_prompt_logprob = logprobs_end
    start = end - chunk.num_tokens
    plan.image_spans += [
        Span(len(plan.slots), max(first, start), stop)
        for first, stop in sequence.whole_spans
        if start + 1 < stop <= end
    ]
    plan.slots.append(sequence.slot)
    plan.query_lens.append(chunk.num_tokens)
    plan.seq_lens.append(end)
    if chunk.num_tokens > 1:
        plan.prefill_pages.append(sequence.pages.full_pages[: pages_for(end)])
        if snapshots := sequence.pages.snapshots:
            lengths = snapshots.snapshot_lengths(start, end)
            plan.snapshots += [Snapshot(len(plan.slots) - 1, length) for length in lengths]


def _add_requested_details(plan: Plan, rows: Rows) -> None:
    """Notes the rows that need a grammar's mask, or report hidden states or routed experts."""
    for row, sequence in enumerate(rows):
        if sequence is None:
            continue
        end = sequence.num_scheduled_tokens
        if sequence.matcher and end >= sequence.num_prefill_tokens:
            plan.constrained_rows.append(ConstrainedRow(row, sequence.id, sequence.matcher))
        if sequence.next_hidden_state is not None and sequence.next_hidden_state < end:
            plan.hidden_state_spans.append(Span(row, sequence.next_hidden_state, end))
            sequence.next_hidden_state = end
        if sequence.next_routed_experts is not None and sequence.next_routed_experts < end:
            plan.routed_expert_spans.append(Span(row, sequence.next_routed_experts, end))
            sequence.next_routed_experts = end
