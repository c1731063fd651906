"""Respells a regular expression in the few forms that xgrammar reads as Python and JavaScript do.

Inside a JSON string it would write a literal quote or newline raw, and take `(ab+)?` for `(a?b+)?`.
"""

import json
import re
import warnings
from collections.abc import Iterable
from importlib import import_module
from types import MappingProxyType
from typing import Any

Ranges = list[tuple[int, int]]

_PARSER: Any = import_module("re._parser")
_LAST = 0x10FFFF
_SURROGATES, _ESCAPED = [(0xD800, 0xDFFF)], [(0, 31), (34, 34), (92, 92)]
_CATEGORIES = MappingProxyType(
    {
        "DIGIT": [(48, 57)],
        "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
        "SPACE": [(9, 13), (32, 32)],
    }
)
_OTHER_SPACES = [(28, 31), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)]
_OTHER_SPACES += [(0x2028, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)]
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_JAVASCRIPT = re.compile(r"\\\\|(\(\?<\w+>)|(\\[wds])-")
_UNREADABLE = re.compile(r"\\(?:[pPkc]|u\{)")
_MAX_COPIES = 4  # Of a class with escapes, which make a longer repeat slow.
_MAX_LENGTH = 1 << 16


class NotRegularError(ValueError):
    """It is a pattern, but no grammar can follow it."""


def respell(pattern: str, in_json: bool = False) -> str:
    """For a whole string, or for what stands between JSON's quotes. Raises ValueError."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"the pattern is longer than {_MAX_LENGTH:,} characters")
    try:
        parsed = _parse(pattern)
        speller = _Speller(in_json, parsed.state.flags)
        spelt = speller.sequence(parsed, True, True)
    except (re.error, RecursionError, OverflowError) as error:
        kind = NotRegularError if _UNREADABLE.search(pattern) else ValueError
        raise kind(f"cannot read the pattern {pattern[:80]!r}: {error}") from None
    # The tail matches nothing. With a character beyond ASCII, xgrammar takes a pattern literally.
    return f"({spelt})(é){{0}}"


def width(pattern: str) -> tuple[int, int]:
    """The least and the most characters in a match, of one that `respell` takes."""
    least, most = _parse(pattern).getwidth()
    return least, most


def containing(pattern: str) -> str | None:
    """If it is one character or class: a pattern for any text that holds it, with one reading."""
    parsed = _parse(pattern)
    speller = _Speller(False, parsed.state.flags)
    if len(parsed) != 1 or not (ranges := speller.ranges(str(parsed[0][0]), parsed[0][1])):
        return None
    own = "".join(f"{_character(low)}-{_character(high)}" for low, high in ranges)
    return rf"[^{own}]*[{own}][\s\S]*"


def _parse(pattern: str) -> Any:
    source = _JAVASCRIPT.sub(lambda m: "(" if m[1] else rf"{m[2]}\-" if m[2] else m[0], pattern)
    with warnings.catch_warnings(action="ignore"):
        return _PARSER.parse(source)


class _Speller:
    def __init__(self, in_json: bool, flags: int) -> None:
        self._in_json = in_json
        self._is_counted = False  # Within a long counted repeat.
        self._ignores_case = bool(flags & re.IGNORECASE)
        self._any = _without([(0, _LAST)], [] if flags & re.DOTALL else _LINE_ENDS)

    def sequence(self, items: Any, is_first: bool, is_last: bool) -> str:
        """The flags say where anchors may stand, which then hold by themselves."""
        last = len(items) - 1
        return "".join(
            self._item(str(kind), value, is_first and index == 0, is_last and index == last)
            for index, (kind, value) in enumerate(items)
        )

    def ranges(self, kind: str, value: Any) -> Ranges | None:
        """Of an item that is one character."""
        match kind:
            case "LITERAL":
                return [(value, value)]
            case "NOT_LITERAL":
                return self._all_but([(value, value)])
            case "ANY":
                return self._any
        return self._class(value) if kind == "IN" else None

    def _item(self, kind: str, value: Any, is_first: bool, is_last: bool) -> str:
        if (ranges := self.ranges(kind, value)) is not None:
            return self._one_of(ranges)
        match kind:
            case "BRANCH":
                return f"({'|'.join(self.sequence(s, is_first, is_last) for s in value[1])})"
            case "SUBPATTERN" if not (value[1] or value[2]):
                return self.sequence(value[3], is_first, is_last)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                count = f"{{{least},{'' if most == _PARSER.MAXREPEAT else most}}}"
                was_counted, copies = self._is_counted, least if most == _PARSER.MAXREPEAT else most
                self._is_counted |= copies > _MAX_COPIES
                inner, self._is_counted = self.sequence(items, False, False), was_counted
                return inner and f"({inner})" + {"{0,}": "*", "{1,}": "+"}.get(count, count)
            case "AT" if (is_first and "BEGINNING" in str(value)) or (
                is_last and "END" in str(value)
            ):
                return ""
        raise NotRegularError(
            "look-arounds, back-references, inner anchors and local flags cannot be enforced"
        )

    def _class(self, members: Any) -> Ranges:
        is_negated, ranges = str(members[0][0]) == "NEGATE", Ranges()
        for kind, value in members[is_negated:]:
            if str(kind) != "CATEGORY":
                ranges.append(value if str(kind) == "RANGE" else (value, value))
                continue
            name, is_not = str(value).rpartition("_")[2], "NOT" in str(value)
            named = _CATEGORIES[name] + _OTHER_SPACES * (name == "SPACE" and is_not != is_negated)
            ranges += _without([(0, _LAST)], named) if is_not else named
        return self._all_but(ranges) if is_negated else ranges

    def _all_but(self, ranges: Ranges) -> Ranges:
        if self._ignores_case:
            raise NotRegularError("a negated class cannot be enforced where case is ignored")
        return _without([(0, _LAST)], ranges)

    def _one_of(self, ranges: Ranges) -> str:
        # Taken from the whole, so that they are sorted and joined: many make each mask slow.
        if not (ranges := _without([(0, _LAST)], _without([(0, _LAST)], ranges) + _SURROGATES)):
            raise NotRegularError("a class holds no character")
        if not self._in_json:
            return _spell_class(ranges)
        plain = _without(ranges, _ESCAPED)
        codes = [code for code in range(93) if not _without([(code, code)], ranges)]
        escapes = [json.dumps(chr(code))[1:-1] for code in codes if code < 32 or chr(code) in '"\\']
        if plain:
            escapes = [] if self._is_counted else [short for short in escapes if len(short) == 2]
        forms = [_spell_class(plain)] if plain else []
        forms += ["".join(map(_character, map(ord, escape))) for escape in escapes]
        return f"({'|'.join(forms)})" if escapes else forms[0]


def _without(ranges: Iterable[tuple[int, int]], holes: Ranges) -> Ranges:
    kept, holes = [], sorted(holes)
    for low, high in ranges:
        for start, end in holes:
            if start <= high and low <= end:
                kept += [(low, start - 1)] * (low < start)
                low = end + 1
        kept += [(low, high)] * (low <= high)
    return kept


def _spell_class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    spans = (_character(a) + f"-{_character(b)}" * (a < b) for a, b in ranges)
    return f"[{''.join(spans)}]"


def _character(code: int) -> str:
    return chr(code) if code > 127 or chr(code).isalnum() else f"\\u{code:04x}"
