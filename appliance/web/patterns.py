"""Compiles a caller's regular expression. Each match must then be given a `timeout`."""

import math
from typing import Any

import regex

_MAX_REPEATS = 10_000  # Compiling unrolls them, with no deadline.


def compile_pattern(text: str) -> Any:
    """Raises ValueError."""
    if regex.search(r"\(\?[\w-]*x", text):  # It could hide a count from the check below.
        raise ValueError("the verbose flag is not supported")
    counts = [(end, int(count[:9]) or 1) for end, count in regex.findall(r"(\)?)\{0*(\d+)", text)]
    # Only a group can hold another repeat.
    groups = math.prod(count for end, count in counts if end)
    if groups * sum([count for end, count in counts if not end] or [1]) > _MAX_REPEATS:
        raise ValueError("it repeats too much")
    try:
        return regex.compile(text, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, KeyError) as error:
        raise ValueError(str(error)) from None
