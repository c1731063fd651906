"""The life cycle of sequences: held, waiting, running, leaving, and gone."""

from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from appliance.config.engine import SchedulerConfig
from appliance.protocol.plan import Admission, Plan
from appliance.protocol.request import Identity, Request
from appliance.scheduler.adapters import AdapterSlots
from appliance.scheduler.fairness import FairQueue
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.sequence import Sequence


class SequenceTable:
    """All sequences by their state, and the only code that moves one to another state.

    So a sequence gets its slot, pages and adapter in one place, and gives them up in one place.
    Dicts with no values stand for ordered sets.
    """

    def __init__(self, config: SchedulerConfig, kv: KVAllocator, adapters: AdapterSlots) -> None:
        self.unfinished: dict[int, Sequence] = {}  # By id.
        self.offline: set[Sequence] = set()  # Those of `unfinished` that are rows of a batch.
        self.held: dict[Sequence, None] = {}  # Kept out of the queue by the pause gate.
        self.waiting = FairQueue()
        self.running: dict[Sequence, None] = {}  # In order of admission.
        self.leaving: set[Sequence] = set()  # Finished or preempted, but in a step in flight.
        self._config = config
        self._kv = kv
        self._adapters = adapters
        self._free_slots = list(reversed(range(config.num_slots)))
        self._arrival_numbers = count()

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    @property
    def admitted(self) -> list[Sequence]:
        """The sequences that have a slot."""
        return [*self.running, *self.leaving]

    def add(self, request: Request, *, is_held: bool) -> None:
        """Queues a request's first sequence. Its siblings follow once the prompt is computed."""
        identity = request.identity
        if not self._config.enable_prefix_caching:
            # A salt of its own still lets its `n` sequences, and a resumed one, reuse its pages.
            identity = replace(identity, salt=(str(next(self._arrival_numbers)),))
        account = self.waiting.account(identity.tenant, is_offline=request.is_offline)
        sequences = [
            Sequence.of(request, index, identity, account, next(self._arrival_numbers))
            for index in range(request.n)
        ]
        self.unfinished.update((sequence.id, sequence) for sequence in sequences)
        if request.is_offline:
            self.offline.update(sequences)
        first, *siblings = sequences
        first.lead(siblings)
        first.may_fetch_kv = True
        self._enqueue(first, is_held=is_held)

    def release_held(self) -> None:
        for sequence in self.held:
            self.waiting.push(sequence)
        self.held.clear()

    def release_siblings(self, first: Sequence) -> None:
        """Queues the other samples of a request whose prompt is in the prefix cache."""
        for sibling in first.siblings:
            if not sibling.is_finished:
                self.waiting.push(sibling, has_begun=True)
        first.siblings = []

    def admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Gives a waiting sequence a slot, pages and its adapter, if there are enough pages."""
        pages = self._kv.allocate(sequence, self.running)
        if pages is None:
            return False
        self.waiting.take(sequence)
        self.running[sequence] = None
        sequence.account.num_running += 1
        adapter_slot = self._adapters.hold(sequence, plan.adapter_loads)
        sequence.admit(self._free_slots.pop(), pages)
        plan.admissions.append(
            Admission(
                slot=sequence.slot,
                request=sequence.request,
                seed=sequence.seed,
                tokens=sequence.tokens[:],
                num_computed_tokens=pages.num_cached_tokens,
                is_resumed=bool(sequence.num_preemptions),
                adapter_slot=adapter_slot,
                attn_dp_rank=pages.attn_dp_rank,
            )
        )
        self._kv.record_admission(plan, sequence)
        return True

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to the queue. It keeps its tokens, and not its pages."""
        sequence.num_preemptions += 1
        self._stop_running(sequence)

    def preempt_all(self) -> None:
        for sequence in list(self.running):
            self.preempt(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence in any state."""
        sequence.is_finished = True
        sequence.close_pending_kv()
        del self.unfinished[sequence.id]
        self.offline.discard(sequence)
        siblings = [sibling for sibling in sequence.siblings if not sibling.is_finished]
        if siblings:  # They still wait for the prompt, so the next one computes it.
            siblings[0].lead(siblings[1:])
            self._enqueue(siblings[0], is_held=sequence in self.held)
        if sequence in self.running:
            self._stop_running(sequence)
        elif sequence in self.held:
            del self.held[sequence]
        else:
            self.waiting.discard(sequence)

    def free_retired(self) -> None:
        """Frees the leaving sequences that no step in flight touches any more."""
        for sequence in [s for s in self.leaving if not _is_in_flight(s)]:
            self._free(sequence)

    def flush_prefixes(self, is_chosen: Callable[[Identity], bool]) -> int:
        """Forgets cached prefixes, and returns their tokens.

        Running sequences go on with their pages, but no later one reuses them.
        """
        return self._kv.flush(is_chosen, self.admitted)

    def check(self) -> None:
        """Asserts that no page, slot or adapter has leaked."""
        admitted = self.admitted
        self._kv.check(admitted)
        slots = self._free_slots + [sequence.slot for sequence in admitted]
        assert sorted(slots) == list(range(self._config.num_slots)), "a slot leaked"
        self._adapters.check(sequence.identity.adapter for sequence in admitted)

    def _enqueue(self, sequence: Sequence, *, is_held: bool) -> None:
        if is_held:
            self.held[sequence] = None
        else:
            self.waiting.push(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence]
        sequence.account.num_running -= 1
        self.leaving.add(sequence)
        if not _is_in_flight(sequence):
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """The one place where a sequence gives up its slot, its pages and its adapter."""
        self.leaving.remove(sequence)
        sequence.peak_computed_tokens = max(
            sequence.peak_computed_tokens, sequence.num_computed_tokens
        )
        self._kv.release(sequence)
        self._adapters.release(sequence)
        del sequence.pages
        self._free_slots.append(sequence.slot)
        if not sequence.is_finished:
            self.waiting.push(sequence, has_begun=True)


def _is_in_flight(sequence: Sequence) -> bool:
    return sequence.num_computed_tokens != sequence.num_scheduled_tokens
