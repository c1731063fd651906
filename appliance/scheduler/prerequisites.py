"""Finds the next waiting sequence that has all that it needs to start."""

from collections.abc import Callable
from concurrent.futures import Future

from appliance.protocol.plan import Grammar, PrerequisiteError
from appliance.scheduler.adapters import AdapterSlots
from appliance.scheduler.fairness import FairQueue
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.media_gate import MAX_ENCODED_AHEAD, MediaGate
from appliance.scheduler.outputs import OutputProcessor
from appliance.scheduler.prefix_gate import PrefixGate
from appliance.scheduler.sequence import Sequence

FetchGrammar = Callable[[str], Future[Grammar]]


class Prerequisites:
    """A sequence's grammar, its adapter, its media, and its KV from elsewhere.

    That KV comes from a disk, another worker, or a running sequence with the same prefix. A
    sequence that waits keeps its place in the queue, and later ones pass it.
    """

    def __init__(
        self,
        fetch_grammar: FetchGrammar,
        kv: KVAllocator,
        adapters: AdapterSlots,
        outputs: OutputProcessor,
        media: MediaGate | None,
        prefixes: PrefixGate | None,
    ) -> None:
        self._prefixes = prefixes
        self._fetch_grammar = fetch_grammar
        self._kv = kv
        self._adapters = adapters
        self._outputs = outputs
        self._media = media

    def first_ready(
        self, queue: FairQueue, *, is_offline: bool, draining_adapters: set[str]
    ) -> Sequence | None:
        """The first in turn whose prerequisites are met. Asking starts those of the others.

        `draining_adapters` gains the adapters that are in the way of a sequence that was passed.
        """
        num_encoding = 0
        for sequence in queue.in_turn(is_offline=is_offline):
            try:
                # Both are asked, so that the grammar and the KV are prepared side by side.
                has_grammar = self._has_grammar(sequence)
                has_kv = self._kv.has_fetched(sequence)
                if not (
                    has_grammar and has_kv and self._adapters.is_ready(sequence, draining_adapters)
                ):
                    continue
                if self._prefixes and not self._prefixes.may_start(sequence):
                    continue
                if self._has_media(sequence, may_fetch=num_encoding < MAX_ENCODED_AHEAD):
                    return sequence
                num_encoding += 1
            except PrerequisiteError as error:
                self._outputs.abort(sequence.id, error)
        return None

    def _has_media(self, sequence: Sequence, *, may_fetch: bool) -> bool:
        if not (self._media and sequence.request.media):
            return True
        return self._media.may_start(sequence, may_fetch=may_fetch)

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
