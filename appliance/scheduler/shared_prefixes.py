"""Finds the decode rows that share a prefix, so that cascade attention reads it once for all."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from appliance.protocol.plan import FULL_ATTENTION, PAGE_SIZE, PREFIX_UNIT, Prefix
from appliance.scheduler.rows import Rows

_PAGES_PER_UNIT = PREFIX_UNIT // PAGE_SIZE
_MAX_SPLITS = 4  # How often a group is split again where its rows part.


class _Group(NamedTuple):
    """The sorted members from `start` to `stop - 1`, and the length that all of them share."""

    length: int
    start: int
    stop: int

    @property
    def saved_tokens(self) -> int:
        return self.length * (self.stop - self.start - 1)


class SharedPrefixes:
    """The groups of rows with a common prefix, kept for as long as the rows stay the same.

    A row is in one group at most: that of the branch of the radix tree which saves most.
    """

    def __init__(self, min_saved_tokens: int) -> None:
        self._min_saved_tokens = min_saved_tokens
        self._rows: Rows = []
        self._prefixes: list[Prefix] = []

    def among(self, decode_rows: Rows) -> list[Prefix]:
        """Must be called for every step: a sequence's pages are replaced only if it misses one."""
        if decode_rows != self._rows:
            self._rows = decode_rows
            self._prefixes = _find_prefixes(decode_rows, self._min_saved_tokens)
        return self._prefixes


def _find_prefixes(rows: Rows, min_saved_tokens: int) -> list[Prefix]:
    # A member is a row's pages and its number: a plain tuple, since this runs for every row.
    by_first_unit: defaultdict[int, list[tuple[list[int], int]]] = defaultdict(list)
    for row, sequence in enumerate(rows):
        if sequence is None:
            continue
        pages = sequence.pages.tables[FULL_ATTENTION].pages
        if len(pages) > _PAGES_PER_UNIT:
            by_first_unit[pages[_PAGES_PER_UNIT - 1]].append((pages, row))
    prefixes = []
    saved_tokens = 0
    for members in by_first_unit.values():
        if len(members) < 2:
            continue
        members.sort()  # Those with long shared prefixes become neighbours.
        lengths = [_shared_length(a, b) for (a, _), (b, _) in pairwise(members)]
        for group in _best_groups(lengths, 0, len(members), _MAX_SPLITS):
            own_rows = [row for _, row in members[group.start : group.stop]]
            prefixes.append(Prefix(group.length, _with_draft_rows(rows, own_rows)))
            saved_tokens += group.saved_tokens
    return prefixes if saved_tokens >= min_saved_tokens else []


def _shared_length(left: list[int], right: list[int]) -> int:
    """Returns the tokens that two page tables share, rounded down to a `PREFIX_UNIT`.

    Two sequences that have the same page have the same tokens up to its end.
    """
    last_pages = range(_PAGES_PER_UNIT - 1, min(len(left), len(right)), _PAGES_PER_UNIT)
    num_units = bisect_left(last_pages, x=True, key=lambda index: left[index] != right[index])
    return num_units * PREFIX_UNIT


def _best_groups(lengths: list[int], start: int, stop: int, max_splits: int) -> list[_Group]:
    """One group of these members, or the best of each branch. `lengths` lie between neighbours."""
    if stop - start < 2:
        return []
    joined = _Group(min(lengths[start : stop - 1]), start, stop)
    if not max_splits:
        return [joined]
    splits = [index + 1 for index in range(start, stop - 1) if lengths[index] == joined.length]
    branches = [
        group
        for first, end in pairwise([start, *splits, stop])
        for group in _best_groups(lengths, first, end, max_splits - 1)
    ]
    is_better = sum(group.saved_tokens for group in branches) > joined.saved_tokens
    return branches if is_better else [joined]


def _with_draft_rows(rows: Rows, own_rows: list[int]) -> list[int]:
    found: list[int] = []
    for row in own_rows:
        end = row + 1
        while end < len(rows) and rows[end] is None:
            end += 1
        found += range(row, end)
    return sorted(found)
