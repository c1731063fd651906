"""Respells a regular expression in the few forms that xgrammar reads as Python and JavaScript do.

The result holds only classes, groups, alternatives and counts, and must match a whole text.
"""

import re
import warnings
from collections.abc import Callable
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple

from appliance.grammar.characters import Ranges, all_but, as_text, in_either_case, normalized

Spell = Callable[[Ranges], str]  # The pattern for one character of a set.

_PARSER: Any = import_module("re._parser")
_CATEGORIES = MappingProxyType(
    {
        "DIGIT": [(48, 57)],
        "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
        "SPACE": [(9, 13), (32, 32)],
    }
)
_OTHER_SPACES = [(28, 31), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)]
_OTHER_SPACES += [(0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)]
_OTHER_SPACES += [(0xFEFF, 0xFEFF)]
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_JAVASCRIPT = re.compile(r"\\\\|(\(\?<\w+>)|(\\[wds])-")
_UNREADABLE = re.compile(r"\\(?:[pPkc]|u\{)")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_MAX_LENGTH = 1 << 16
_MAX_FOLDED = 1 << 15  # Characters whose other case is looked up, for one pattern.
_MAX_UNROLLED = 128  # For a larger count, xgrammar tries every token anew at each step.


class NotRegularError(ValueError):
    """It is a pattern, but no grammar can follow it."""


class CountedEnd(NamedTuple):
    """An anchored pattern that ends with a counted class, such as `^id-[a-z]{1,200}$`."""

    start: str  # Respelt.
    characters: Ranges
    least: int
    most: int | None


def translate_pattern(pattern: str) -> str:
    """The pattern for a whole match. Raises ValueError."""
    return _respell(pattern, as_text, filler="", unrolls=False)


def translate_search_pattern(
    pattern: str, spell: Spell = as_text, filler: str = "", unrolls: bool = False
) -> str:
    """The pattern for any text that holds a match, as JSON Schema has it. Raises ValueError.

    `filler` is the pattern for the text around the match, which is by default any.
    """
    return _respell(pattern, spell, filler or f"{spell(all_but([]))}*", unrolls)


def search_lengths(pattern: str) -> tuple[int, int | None]:
    """The least and the most characters of a text that holds a match."""
    parsed = _parse(pattern)
    least, most = parsed.getwidth()
    is_whole = all(_anchors(parsed, 0)) and all(_anchors(parsed, -1))
    return least, most if is_whole and most < _PARSER.MAXREPEAT - 1 else None


def counted_end(pattern: str, spell: Spell) -> CountedEnd | None:
    """The parts of a pattern, if it is anchored and ends with a counted class."""
    parsed = _parse(pattern)
    items = _ungrouped(parsed)
    if len(items) < 3 or not all(_anchors(items, 0)) or str(items[-1][0]) != "AT":
        return None
    kind, value = items[-2]
    if str(kind) not in _REPEATS or len(repeated := _ungrouped(value[2])) != 1:
        return None
    speller = _Speller(parsed.state.flags, spell, filler="", unrolls=True)
    if (characters := speller.characters(*repeated[0])) is None:
        return None
    start = speller.sequence(items[:-2], is_first=True, is_last=False)
    return CountedEnd(start, characters, *_counts(value))


def repeat(atom: str, least: int, most: int | None) -> str:
    """A counted repeat, of which xgrammar prepares the mask for every position."""
    whole_blocks, least = divmod(least, _MAX_UNROLLED)
    blocks = _count(atom, _MAX_UNROLLED, _MAX_UNROLLED) * whole_blocks
    if most is not None:
        most -= whole_blocks * _MAX_UNROLLED
    if most is None or most <= _MAX_UNROLLED:
        return blocks + _count(atom, least, most)
    nested = most - _MAX_UNROLLED  # One after another, optional parts would be ambiguous.
    last = _count(atom, 0, _MAX_UNROLLED - least)
    return blocks + _count(atom, least, least) + f"({atom}" * nested + last + "){0,1}" * nested


def _count(atom: str, least: int, most: int | None) -> str:
    if most is None:
        return _count(atom, least - 1, least - 1) + f"{atom}+" if least else f"{atom}*"
    return f"{atom}{{{least},{most}}}" if most else ""


def _respell(pattern: str, spell: Spell, filler: str, unrolls: bool) -> str:
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"the pattern is longer than {_MAX_LENGTH:,} characters")
    try:
        parsed = _parse(pattern)
        if filler and parsed.state.flags & re.MULTILINE:
            raise NotRegularError("the anchors of lines cannot be enforced")
        speller = _Speller(parsed.state.flags, spell, filler, unrolls)
        return f"({speller.sequence(parsed, is_first=True, is_last=True)})"
    except (re.error, RecursionError, OverflowError) as error:
        kind = NotRegularError if _UNREADABLE.search(pattern) else ValueError
        raise kind(f"cannot read the pattern {pattern[:80]!r}: {error}") from None


def _parse(pattern: str) -> Any:
    source = _JAVASCRIPT.sub(lambda m: "(" if m[1] else rf"{m[2]}\-" if m[2] else m[0], pattern)
    with warnings.catch_warnings(action="ignore"):
        return _PARSER.parse(source)


def _counts(repeated: Any) -> tuple[int, int | None]:
    least, most, _ = repeated
    return least, None if most == _PARSER.MAXREPEAT else most


def _ungrouped(items: Any) -> list[Any]:
    """The items of a sequence, with each plain group replaced by its own."""
    flat: list[Any] = []
    for kind, value in items:
        is_group = str(kind) == "SUBPATTERN" and not (value[1] or value[2])
        flat += _ungrouped(value[3]) if is_group else [(kind, value)]
    return flat


def _anchors(items: Any, end: int) -> list[bool]:
    """For each alternative, whether it has an anchor at its start (0) or at its end (-1)."""
    if not (items := _ungrouped(items)):
        return [False]
    kind, value = items[end]
    if str(kind) == "BRANCH":
        return [found for branch in value[1] for found in _anchors(branch, end)]
    return [str(kind) == "AT" and ("END" if end else "BEGINNING") in str(value)]


def _trimmed(given: Any, end: int) -> list[Any]:
    """A sequence with any repeat at its start (0) or end (-1) at its least, for beside a filler."""
    if not (items := _ungrouped(given)):
        return items
    kind, value = items[end]
    if str(kind) in _REPEATS:
        items[end] = kind, (value[0], value[0], value[2])
    elif str(kind) == "BRANCH":
        items[end] = kind, (None, [_trimmed(branch, end) for branch in value[1]])
    return items


class _Speller:
    """A walk over one parsed pattern."""

    def __init__(self, flags: int, spell: Spell, filler: str, unrolls: bool) -> None:
        self._spell = spell
        self._filler = filler
        self._unrolls = unrolls
        self._ignores_case = bool(flags & re.IGNORECASE)
        self._folded = 0
        self._any = all_but([] if flags & re.DOTALL else _LINE_ENDS)

    def sequence(self, given: Any, is_first: bool, is_last: bool) -> str:
        """The flags say where anchors may stand. In a search, an end without one gets a filler."""
        items, before, after = _ungrouped(given), "", ""
        if self._filler and is_first and not any(_anchors(items, 0)):
            before, is_first = self._filler, False
            items = _trimmed(items, 0)
        if self._filler and is_last and not any(_anchors(items, -1)):
            after, is_last = self._filler, False
            items = _trimmed(items, -1)
        last = len(items) - 1
        spelt = "".join(
            self._item(str(kind), value, is_first and index == 0, is_last and index == last)
            for index, (kind, value) in enumerate(items)
        )
        return before + spelt + after if spelt else before or after

    def characters(self, kind: Any, value: Any) -> Ranges | None:
        """The set that an item matches, if it is one character."""
        match str(kind):
            case "LITERAL":
                ranges = self._cased([(value, value)])
            case "NOT_LITERAL":
                ranges = self._all_but([(value, value)])
            case "ANY":
                ranges = self._any
            case "IN":
                ranges = self._class(value)
            case _:
                return None
        if not (ranges := normalized(ranges)):
            raise NotRegularError("a class holds no character")
        return ranges

    def _item(self, kind: str, value: Any, is_first: bool, is_last: bool) -> str:
        if (ranges := self.characters(kind, value)) is not None:
            return self._spell(ranges)
        if kind == "BRANCH":
            return f"({'|'.join(self.sequence(s, is_first, is_last) for s in value[1])})"
        if kind in _REPEATS:
            inner = self.sequence(value[2], is_first=False, is_last=False)
            return inner and self._repeat(f"({inner})", *_counts(value))
        is_start, is_end = "BEGINNING" in str(value), "END" in str(value)
        if kind == "AT" and ((is_first and is_start) or (is_last and is_end)):
            return ""
        raise NotRegularError(
            "look-arounds, back-references, inner anchors and local flags cannot be enforced"
        )

    def _repeat(self, atom: str, least: int, most: int | None) -> str:
        if self._unrolls:
            return repeat(atom, least, most)
        count = f"{{{least},{'' if most is None else most}}}"
        return "" if most == 0 else atom + {"{0,}": "*", "{1,}": "+"}.get(count, count)

    def _class(self, members: Any) -> Ranges:
        is_negated, ranges = str(members[0][0]) == "NEGATE", Ranges()
        for kind, value in members[is_negated:]:
            if str(kind) != "CATEGORY":
                ranges += self._cased([value if str(kind) == "RANGE" else (value, value)])
                continue
            name, is_not = str(value).rpartition("_")[2], "NOT" in str(value)
            named = _CATEGORIES[name] + _OTHER_SPACES * (name == "SPACE" and is_not != is_negated)
            ranges += all_but(named) if is_not else named
        return self._all_but(ranges) if is_negated else ranges

    def _cased(self, ranges: Ranges) -> Ranges:
        if not self._ignores_case:
            return ranges
        self._folded += sum(high - low for low, high in ranges)
        if self._folded > _MAX_FOLDED:
            raise NotRegularError("classes this large cannot be enforced where case is ignored")
        return in_either_case(ranges)

    def _all_but(self, ranges: Ranges) -> Ranges:
        if self._ignores_case:
            raise NotRegularError("a negated class cannot be enforced where case is ignored")
        return all_but(ranges)
