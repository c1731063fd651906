"""Keeps prompts from reaching a media item before the tower has encoded it."""

from collections import OrderedDict
from collections.abc import Callable

from appliance.protocol.plan import PendingMedia, Plan
from appliance.protocol.request import MediaItem, Request
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.sequence import Sequence

FetchMedia = Callable[[Request, MediaItem, int], PendingMedia]  # The last is the flushes so far.
MAX_ENCODED_AHEAD = 2  # So many waiting sequences, the first in turn, may use the tower.


class MediaGate:
    """Asks for each item shortly before its chunk, so that few embeddings are held at once."""

    def __init__(self, fetch_media: FetchMedia, kv: KVAllocator) -> None:
        # Whether the plan that is being made has met an unfinished item, of each kind of request.
        self.has_online_waiting = self.has_offline_waiting = False
        self._fetch_media = fetch_media
        self._kv = kv
        self._of_waiting: OrderedDict[Sequence, PendingMedia] = OrderedDict()
        self._of_running: dict[Sequence, list[PendingMedia]] = {}

    def begin_plan(self) -> None:
        self.has_online_waiting = self.has_offline_waiting = False
        for sequence in [each for each in self._of_waiting if each.is_finished]:
            del self._of_waiting[sequence]
        self._of_running = {
            sequence: held
            for sequence, held in self._of_running.items()
            if not sequence.is_finished
            and sequence.num_scheduled_tokens < sequence.num_prefill_tokens
        }

    def may_start(self, sequence: Sequence, *, may_fetch: bool) -> bool:
        """Whether a waiting sequence's first item past its cached prefix is encoded, if any."""
        if sequence.pending_kv and sequence.request.bootstrap_room:  # Another worker encodes.
            return True
        if not (may_fetch or sequence in self._of_waiting):
            return False
        items = _items_in(sequence, self._kv.num_cached_tokens(sequence), len(sequence.tokens))
        if not items:
            return True
        pending = self._of_waiting[sequence] = self._fetch(sequence, items[0])
        self._of_waiting.move_to_end(sequence)
        self._of_running.pop(sequence, None)  # It may have been preempted.
        if len(self._of_waiting) > 2 * MAX_ENCODED_AHEAD:  # Online and offline ones.
            self._of_waiting.popitem(last=False)
        return pending.done()

    def limit_chunk(self, plan: Plan, sequence: Sequence, num_tokens: int) -> int:
        """Returns how many of a running sequence's next tokens have their embeddings.

        One that this plan has admitted must have a row in it, and so gets its first item anyway.
        """
        start = sequence.num_scheduled_tokens
        end = start + num_tokens
        items = _items_in(sequence, start, end)
        fetched = [self._fetch(sequence, item) for item in items]
        is_new = bool(plan.admissions) and plan.admissions[-1].slot == sequence.slot
        for item, pending in zip(items, fetched, strict=True):
            first = item.spans[0][0]
            if not pending.done() and not (is_new and first <= start):
                end = min(end, max(first, start))
        plan.media += fetched
        self._of_waiting.pop(sequence, None)
        self._of_running.pop(sequence, None)
        if held := [
            each for item, each in zip(items, fetched, strict=True) if item.spans[-1][1] > end
        ]:
            self._of_running[sequence] = held
        return end - start

    def _fetch(self, sequence: Sequence, item: MediaItem) -> PendingMedia:
        pending = self._fetch_media(sequence.request, item, self._kv.num_flushes)
        if not pending.done():
            self.has_online_waiting |= not sequence.is_offline
            self.has_offline_waiting |= sequence.is_offline
        return pending


def _items_in(sequence: Sequence, start: int, end: int) -> list[MediaItem]:
    media = sequence.request.media
    return [item for item in media if item.spans[0][0] < end and item.spans[-1][1] > start]
