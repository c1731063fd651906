"""Lays the sequences that a step serves out as the rows of its plan."""

from appliance.protocol.plan import ConstrainedRow, Plan, Span, pages_for
from appliance.scheduler.sequence import Sequence

Rows = list[Sequence | None]  # None for a draft's, which belongs to the sequence before it.


def lay_out(
    plan: Plan,
    decodes: list[Sequence],
    drafts: dict[Sequence, list[int]],
    chunks: list[tuple[int, Sequence]],
) -> Rows:
    rows: Rows = []
    if drafts:
        for sequence in decodes:
            _add_chain(plan, sequence, chain := drafts.get(sequence, []))
            rows += [sequence, *[None] * len(chain)]
    else:
        rows += decodes
        plan.slots = [sequence.slot for sequence in decodes]
        plan.ends = [sequence.scheduled for sequence in decodes]
    plan.counts, plan.decode_rows = [1] * len(rows), len(rows)
    for size, sequence in sorted(chunks, key=lambda chunk: chunk[0] > 1):
        _add_chunk(plan, sequence, size)
        rows.append(sequence)
    for row, owner in enumerate(rows):
        if owner and owner.matcher and owner.scheduled >= owner.filled:
            plan.constrained_rows.append(ConstrainedRow(row, owner.id, owner.matcher))
        if owner and owner.tap_next is not None and owner.tap_next < owner.scheduled:
            plan.taps.append(Span(row, owner.tap_next, owner.scheduled))
            owner.tap_next = owner.scheduled
        if owner and owner.route_next is not None and owner.route_next < owner.scheduled:
            plan.routed_experts.append(Span(row, owner.route_next, owner.scheduled))
            owner.route_next = owner.scheduled
    return rows


def _add_chain(plan: Plan, sequence: Sequence, chain: list[int]) -> None:
    if chain:
        plan.chains[len(plan.slots)] = chain
    plan.slots += [sequence.slot] * (1 + len(chain))
    plan.ends += range(sequence.scheduled - len(chain), sequence.scheduled + 1)


def _add_chunk(plan: Plan, sequence: Sequence, size: int) -> None:
    end = sequence.scheduled
    stop = min(end, sequence.score_stop)
    if sequence.score_next < stop:
        plan.spans.append(Span(len(plan.slots), sequence.score_next, stop))
        sequence.score_next = stop
    plan.slots.append(sequence.slot)
    plan.counts.append(size)
    plan.ends.append(end)
    if size > 1:
        plan.prefill_pages.append(sequence.lease.pages[: pages_for(end)])
