"""Sets of characters, and the pattern for one member: as plain text, or inside a JSON string."""

import json
from collections.abc import Iterable

Ranges = list[tuple[int, int]]  # Of code points, with both ends included.

_ALL = [(0, 0x10FFFF)]
_SURROGATES = [(0xD800, 0xDFFF)]
_ESCAPED_IN_JSON = [(0, 31), (34, 34), (92, 92)]
_LAST_CASED = 0x1E943
_HEX = "[0-9a-fA-F]"
# Every escape of JSON that stands for a whole character: a lone surrogate does not.
_ALL_ESCAPES = (
    r'[\\]["\\/bfnrt]',
    rf"[\\][u][0-9a-cA-CefEF]{_HEX * 3}",
    rf"[\\][u][dD][0-7]{_HEX * 2}",
    rf"[\\][u][dD][89abAB]{_HEX * 2}[\\][u][dD][c-fC-F]{_HEX * 2}",
)


def without(ranges: Iterable[tuple[int, int]], holes: Ranges) -> Ranges:
    """The ranges, less the holes."""
    holes = sorted(holes)
    kept = []
    for low, high in ranges:
        for start, end in holes:
            if start <= high and low <= end:
                if low < start:
                    kept.append((low, start - 1))
                low = end + 1
        if low <= high:
            kept.append((low, high))
    return kept


def all_but(ranges: Ranges) -> Ranges:
    """The complement of a set, among the characters that UTF-8 can hold."""
    return without(_ALL, ranges + _SURROGATES)


def normalized(ranges: Ranges) -> Ranges:
    """The same set, sorted and joined: many ranges make each mask slow."""
    return all_but(all_but(ranges))


def ranges_of(characters: Iterable[str]) -> Ranges:
    """The set of these characters."""
    return normalized([(ord(character), ord(character)) for character in characters])


def in_either_case(ranges: Ranges) -> Ranges:
    """The set, with the other case of each of its letters."""
    found = list(ranges)
    for low, high in ranges:
        for code in range(low, min(high, _LAST_CASED) + 1):
            other = chr(code).swapcase()
            if other.swapcase() == chr(code) and len(other) == 1 and not low <= ord(other) <= high:
                found.append((ord(other), ord(other)))
    return found


def text_pattern(ranges: Ranges) -> str:
    """The character class of a set, which reads the same in a regex and in EBNF."""
    spans = [
        f"{_class_member(low)}-{_class_member(high)}" if low < high else _class_member(low)
        for low, high in ranges
    ]
    return f"[{''.join(spans)}]"


def json_pattern(ranges: Ranges) -> str:
    """The pattern for one of these characters in a JSON string, the same in a regex and in EBNF."""
    plain = unescaped_in_json(ranges)
    forms = [text_pattern(plain)] if plain else []
    forms += _ALL_ESCAPES if ranges == all_but([]) else _escapes(without(ranges, plain))
    return f"({'|'.join(forms)})"


def unescaped_in_json(ranges: Ranges) -> Ranges:
    """The characters of a set that JSON writes without an escape."""
    return without(ranges, _ESCAPED_IN_JSON)


def _escapes(ranges: Ranges) -> list[str]:
    """The patterns for the usual JSON escape of each character.

    Escapes that differ only in their last character share a class.
    """
    endings: dict[str, str] = {}
    for low, high in ranges:
        for code in range(low, high + 1):
            escape = json.dumps(chr(code))[1:-1]
            endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    return [
        "".join(text_pattern(ranges_of(characters)) for characters in [*start, last])
        for start, last in endings.items()
    ]


def _class_member(code: int) -> str:
    return chr(code) if code > 127 or chr(code).isalnum() else f"\\u{code:04x}"
