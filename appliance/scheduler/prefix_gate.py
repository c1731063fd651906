"""Makes a sequence wait for a prefix that another one is computing."""

from collections.abc import Collection

from appliance.protocol.plan import PAGE_SIZE
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.sequence import AwaitedPrefix, Sequence

_MIN_SAVED_TOKENS = 256  # Fewer are computed in less time than the wait takes.
# A hybrid model's second wait is for the snapshot that the first found missing.
_MAX_WAITS = 2


class PrefixGate:
    """Lets requests that arrive together, as the rollouts of one prompt do, share their prefix.

    Admitted at once, each would compute it, hold pages of its own, and read those in every step.
    """

    def __init__(self, running: Collection[Sequence], kv: KVAllocator) -> None:
        self._running = running
        self._kv = kv

    def may_start(self, sequence: Sequence) -> bool:
        if sequence.awaited_prefix and self._is_coming(sequence.awaited_prefix):
            return False
        sequence.awaited_prefix = None
        if sequence.num_prefix_waits < _MAX_WAITS:
            sequence.awaited_prefix = self._find(sequence)
        sequence.num_prefix_waits += sequence.awaited_prefix is not None
        return sequence.awaited_prefix is None

    def _is_coming(self, prefix: AwaitedPrefix) -> bool:
        leader, length = prefix
        is_caching = leader in self._running and not leader.pages.is_flushed
        return is_caching and leader.num_computed_tokens < length

    def _find(self, sequence: Sequence) -> AwaitedPrefix | None:
        max_length = sequence.max_cached_tokens
        if max_length < _MIN_SAVED_TOKENS:
            return None
        for leader in self._running:
            end = leader.num_computed_tokens + _MIN_SAVED_TOKENS
            if end > leader.num_prefill_tokens or end > max_length:
                continue
            # Offline work may be slow, or not run at all.
            is_in_time = sequence.is_offline or not leader.is_offline
            is_alike = (
                sequence.tokens[end - PAGE_SIZE : end] == leader.tokens[end - PAGE_SIZE : end]
            )
            if not (is_alike and is_in_time and sequence.identity == leader.identity):
                continue
            length = _shared_length(sequence, leader, min(max_length, leader.num_prefill_tokens))
            num_at_hand = max(leader.num_computed_tokens, self._kv.num_cached_tokens(sequence))
            prefix = AwaitedPrefix(leader, length)
            if length - num_at_hand >= _MIN_SAVED_TOKENS and self._is_coming(prefix):
                return prefix
        return None


def _shared_length(left: Sequence, right: Sequence, max_length: int) -> int:
    """Returns the tokens of the whole pages with which both begin."""
    keys = left.prefix_key, right.prefix_key
    length = 0
    while length + PAGE_SIZE <= max_length:
        left_page, right_page = (key.between(length, length + PAGE_SIZE) for key in keys)
        if left_page != right_page:
            break
        length += PAGE_SIZE
    return length
