"""Tells which prompts are likely to come again, so that offloading can leave the others alone."""

from collections import OrderedDict

_MAX_PROMPTS = 1 << 16


class ReuseFilter:
    """The block hashes of the first pages of recent prompts.

    A conversation's second turn is known by its first page, even if all its KV has been evicted.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # Least recently seen first.

    def record(self, first_hash: bytes) -> bool:
        """Notes a prompt, and returns whether an earlier one began with the same page."""
        if first_hash in self._seen:
            self._seen.move_to_end(first_hash)
            return True
        self._seen[first_hash] = None
        if len(self._seen) > _MAX_PROMPTS:
            self._seen.popitem(last=False)
        return False
