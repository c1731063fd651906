"""Compiles a caller's regular expression. Each match must then be given a `timeout`."""

import math
from typing import Any

import regex

_MAX_REPEATS = 10_000  # Compiling unrolls them, with no deadline.


def compile_pattern(text: str) -> Any:
    """The compiled pattern. Raises ValueError if it is invalid, or would be slow to compile."""
    if regex.search(r"\(\?[\w-]*x", text):  # It could hide a count from the check below.
        raise ValueError("the verbose flag is not supported")
    if _max_unrolled_repeats(text) > _MAX_REPEATS:
        raise ValueError("it repeats too much")
    try:
        return regex.compile(text, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, KeyError) as error:
        raise ValueError(str(error)) from None


def _max_unrolled_repeats(text: str) -> int:
    """An upper bound on the copies that the pattern's `{n}` counts unroll into."""
    group_counts = []
    atom_counts = []
    for closes_group, digits in regex.findall(r"(\)?)\{0*(\d+)", text):
        count = int(digits[:9]) or 1
        if closes_group:
            group_counts.append(count)
        else:
            atom_counts.append(count)
    # Only a group can hold another repeat, so only the counts of groups multiply.
    return math.prod(group_counts) * max(sum(atom_counts), 1)
