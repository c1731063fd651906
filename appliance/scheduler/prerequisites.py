"""Finds the next waiting sequence that has all that it needs to start."""

from collections.abc import Callable
from concurrent.futures import Future

from appliance.protocol.plan import Grammar, PrerequisiteError
from appliance.scheduler.adapters import AdapterSlots
from appliance.scheduler.fairness import FairQueue
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.outputs import OutputProcessor
from appliance.scheduler.sequence import Sequence

FetchGrammar = Callable[[str], Future[Grammar]]


class Prerequisites:
    """A sequence's compiled grammar, its KV from a disk or another worker, and its adapter.

    A sequence that waits for one keeps its place in the queue, and later ones pass it.
    """

    def __init__(
        self,
        fetch_grammar: FetchGrammar,
        kv: KVAllocator,
        adapters: AdapterSlots,
        outputs: OutputProcessor,
    ) -> None:
        self._fetch_grammar = fetch_grammar
        self._kv = kv
        self._adapters = adapters
        self._outputs = outputs

    def first_ready(
        self, queue: FairQueue, *, is_offline: bool, draining_adapters: set[str]
    ) -> Sequence | None:
        """The first in turn whose prerequisites are met. Asking starts those of the others.

        `draining_adapters` gains the adapters that are in the way of a sequence that was passed.
        """
        for sequence in queue.in_turn(is_offline=is_offline):
            try:
                # Both are asked, so that the grammar and the KV are prepared side by side.
                has_grammar = self._has_grammar(sequence)
                has_kv = self._kv.has_fetched(sequence)
                if has_grammar and has_kv and self._adapters.is_ready(sequence, draining_adapters):
                    return sequence
            except PrerequisiteError as error:
                self._outputs.abort(sequence.id, error)
        return None

    def _has_grammar(self, sequence: Sequence) -> bool:
        constraint = sequence.request.constraint
        if not constraint:
            return True
        if not sequence.grammar:
            sequence.grammar = self._fetch_grammar(constraint.tag)
        if not sequence.grammar.done():
            return False
        sequence.grammar.result()  # Raises if it did not compile.
        return True
