"""Translates a regex into the few forms that xgrammar reads as Python and JavaScript do.

The result holds only classes, groups, alternatives and counts, and must match a whole text.

Python's own parser reads the regex. It gives a sequence of (kind, value) items, where the value of
a repeat is (min, max, items), of a BRANCH (None, alternatives), and of a SUBPATTERN (group, flags
set, flags cleared, items).
"""

import json
import re
import warnings
from collections.abc import Callable
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple

from appliance.grammar.characters import (
    Ranges,
    all_but,
    in_either_case,
    normalized,
    ranges_of,
    text_pattern,
    without,
)
from appliance.grammar.strings import text_without

CharacterPattern = Callable[[Ranges], str]  # Writes the pattern for one character of a set.

_PARSER: Any = import_module("re._parser")
_FIRST = 0  # The index of the item at a sequence's start,
_LAST = -1  # and at its end.
_CATEGORIES = MappingProxyType(
    {
        "DIGIT": [(48, 57)],
        "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
        "SPACE": [(9, 13), (32, 32)],
    }
)
# Python or JavaScript takes these for white space too.
_OTHER_SPACES = [(28, 31), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)]
_OTHER_SPACES += [(0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)]
_OTHER_SPACES += [(0xFEFF, 0xFEFF)]
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_JAVASCRIPT_SYNTAX = re.compile(r"\\\\|(?P<named_group>\(\?<\w+>)|(?P<category>\\[wds])-")
_JAVASCRIPT_ESCAPES = re.compile(r"\\(?:[pPkc]|u\{)")  # Valid there, but Python cannot read them.
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_MAX_LENGTH = 1 << 16
_MAX_FOLDED = 1 << 15  # Characters whose other case is looked up, for one pattern.
_MAX_UNROLLED = 128  # For a larger count, xgrammar tries every token anew at each step.


class NotRegularError(ValueError):
    """A regex is valid, but no grammar can enforce it."""


class CountedEnd(NamedTuple):
    """An anchored pattern that ends with a counted class, such as `^id-[a-z]{1,200}$`."""

    prefix: str  # The translated pattern before the class.
    characters: Ranges
    min_count: int
    max_count: int | None


class _Style(NamedTuple):
    """How a translation is written."""

    character_pattern: CharacterPattern
    filler: str = ""  # In a search, the pattern for the text around the match.
    unrolls: bool = False
    end_marker: str = ""  # It will end the text, so no open repeat of a class may hold it.
    line_ends: Ranges = _LINE_ENDS


def translate_pattern(pattern: str) -> str:
    """The pattern for a text that matches as a whole. Raises ValueError."""
    return _translate(pattern, _Style(text_pattern))


def translate_terminal(
    pattern: str, character_pattern: CharacterPattern = text_pattern, end_marker: str = ""
) -> str:
    """The pattern for a terminal of a Lark grammar, whose `.` is all but \\n. Raises ValueError."""
    style = _Style(character_pattern, end_marker=end_marker, line_ends=ranges_of("\n"))
    return _translate(pattern, style)


def translate_search_pattern(
    pattern: str,
    character_pattern: CharacterPattern = text_pattern,
    end_marker: str = "",
    unrolls: bool = False,
) -> str:
    """The pattern for any text that holds a match, as JSON Schema has it. Raises ValueError.

    With `unrolls`, counts are written as `repeat` does.
    """
    anything = all_but([])
    filler = text_without(end_marker, anything) if end_marker else f"{character_pattern(anything)}*"
    return _translate(pattern, _Style(character_pattern, filler, unrolls, end_marker))


def regex_expression(pattern: str) -> str:
    """The body of an EBNF rule that matches a translated pattern."""
    return f"Regex({json.dumps(pattern, ensure_ascii=False)})"


def search_lengths(pattern: str) -> tuple[int, int | None]:
    """The minimum and maximum length of a text that holds a match."""
    parsed = _parse(pattern)
    min_length, max_length = parsed.getwidth()
    is_anchored = all(_anchors(parsed, _FIRST)) and all(_anchors(parsed, _LAST))
    is_bounded = is_anchored and max_length < _PARSER.MAXREPEAT - 1
    return min_length, max_length if is_bounded else None


def split_counted_end(pattern: str, character_pattern: CharacterPattern) -> CountedEnd | None:
    """The parts of a pattern, if it is anchored and ends with a counted class."""
    parsed = _parse(pattern)
    items = _ungrouped(parsed)
    if len(items) < 3 or not all(_anchors(items, _FIRST)):
        return None
    *prefix_items, (kind, value), (last_kind, _) = items
    if str(last_kind) != "AT" or str(kind) not in _REPEATS:
        return None
    repeated = _ungrouped(value[2])
    if len(repeated) != 1:
        return None
    translator = _Translator(parsed.state.flags, _Style(character_pattern, unrolls=True))
    characters = translator.characters(*repeated[0])
    if characters is None:
        return None
    prefix = translator.sequence(prefix_items, is_first=True, is_last=False)
    return CountedEnd(prefix, characters, *_counts(value))


def repeat(atom: str, min_count: int, max_count: int | None) -> str:
    """A counted repeat, in pieces so short that xgrammar prepares the mask for every position."""
    num_blocks, min_count = divmod(min_count, _MAX_UNROLLED)
    blocks = _counted(atom, _MAX_UNROLLED, _MAX_UNROLLED) * num_blocks
    if max_count is not None:
        max_count -= num_blocks * _MAX_UNROLLED
    if max_count is None or max_count <= _MAX_UNROLLED:
        return blocks + _counted(atom, min_count, max_count)
    depth = max_count - _MAX_UNROLLED  # One after another, optional parts would be ambiguous.
    innermost = _counted(atom, 0, _MAX_UNROLLED - min_count)
    optional = f"({atom}" * depth + innermost + "){0,1}" * depth
    return blocks + _counted(atom, min_count, min_count) + optional


def _counted(atom: str, min_count: int, max_count: int | None) -> str:
    if max_count is not None:
        return f"{atom}{{{min_count},{max_count}}}" if max_count else ""
    if min_count == 0:
        return f"{atom}*"
    return _counted(atom, min_count - 1, min_count - 1) + f"{atom}+"


def _translate(pattern: str, style: _Style) -> str:
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"the pattern is longer than {_MAX_LENGTH:,} characters")
    try:
        parsed = _parse(pattern)
        if style.filler and parsed.state.flags & re.MULTILINE:
            raise NotRegularError("the anchors of lines cannot be enforced")
        translator = _Translator(parsed.state.flags, style)
        return f"({translator.sequence(parsed, is_first=True, is_last=True)})"
    except (re.error, RecursionError, OverflowError) as error:
        kind = NotRegularError if _JAVASCRIPT_ESCAPES.search(pattern) else ValueError
        raise kind(f"cannot read the pattern {pattern[:80]!r}: {error}") from None


def _parse(pattern: str) -> Any:
    source = _JAVASCRIPT_SYNTAX.sub(_as_python_syntax, pattern)
    with warnings.catch_warnings(action="ignore"):
        return _PARSER.parse(source)


def _as_python_syntax(match: re.Match[str]) -> str:
    if match["named_group"]:
        return "("
    if match["category"]:  # A hyphen after it begins no range.
        return rf"{match['category']}\-"
    return match[0]


def _counts(repeated: Any) -> tuple[int, int | None]:
    min_count, max_count, _ = repeated
    return min_count, None if max_count == _PARSER.MAXREPEAT else max_count


def _ungrouped(items: Any) -> list[Any]:
    """The items of a sequence, with each group that changes no flag replaced by its own items."""
    flat: list[Any] = []
    for kind, value in items:
        if str(kind) == "SUBPATTERN":
            _, flags_set, flags_cleared, inner = value
            if not (flags_set or flags_cleared):
                flat += _ungrouped(inner)
                continue
        flat.append((kind, value))
    return flat


def _anchors(sequence: Any, side: int) -> list[bool]:
    """For each alternative, whether it has an anchor at that side: `_FIRST` or `_LAST`."""
    items = _ungrouped(sequence)
    if not items:
        return [False]
    kind, value = items[side]
    if str(kind) == "BRANCH":
        return [found for branch in value[1] for found in _anchors(branch, side)]
    anchor = "BEGINNING" if side == _FIRST else "END"
    return [str(kind) == "AT" and anchor in str(value)]


def _trimmed(sequence: Any, side: int) -> list[Any]:
    """A sequence with any repeat at that side cut to its minimum: a filler matches the rest."""
    items = _ungrouped(sequence)
    if not items:
        return items
    kind, value = items[side]
    if str(kind) in _REPEATS:
        min_count, _, inner = value
        items[side] = kind, (min_count, min_count, inner)
    elif str(kind) == "BRANCH":
        items[side] = kind, (None, [_trimmed(branch, side) for branch in value[1]])
    return items


class _Translator:
    """A walk over one parsed pattern, which writes its translation."""

    def __init__(self, flags: int, style: _Style) -> None:
        self._character_pattern = style.character_pattern
        self._filler = style.filler
        self._unrolls = style.unrolls
        self._end_marker = style.end_marker
        self._ignores_case = bool(flags & re.IGNORECASE)
        self._num_folded = 0
        self._dot = all_but([] if flags & re.DOTALL else style.line_ends)

    def sequence(self, sequence: Any, is_first: bool, is_last: bool) -> str:
        """Translates a sequence, which may have anchors only if it is first or last in the pattern.

        In a search, an end that has no anchor gets the filler.
        """
        items = _ungrouped(sequence)
        before = after = ""
        if self._filler and is_first and not any(_anchors(items, _FIRST)):
            before = self._filler
            is_first = False
            items = _trimmed(items, _FIRST)
        if self._filler and is_last and not any(_anchors(items, _LAST)):
            after = self._filler
            is_last = False
            items = _trimmed(items, _LAST)
        last = len(items) - 1
        middle = "".join(
            self._item(str(kind), value, is_first and index == 0, is_last and index == last)
            for index, (kind, value) in enumerate(items)
        )
        if not middle:  # Two fillers in a row would be ambiguous.
            return before or after
        return before + middle + after

    def characters(self, kind: Any, value: Any) -> Ranges | None:
        """The set that an item matches, if it is one character."""
        match str(kind):
            case "LITERAL":
                ranges = self._case_folded([(value, value)])
            case "NOT_LITERAL":
                ranges = self._negated([(value, value)])
            case "ANY":
                ranges = self._dot
            case "IN":
                ranges = self._class(value)
            case _:
                return None
        ranges = normalized(ranges)
        if not ranges:
            raise NotRegularError("a class holds no character")
        return ranges

    def _item(self, kind: str, value: Any, is_first: bool, is_last: bool) -> str:
        ranges = self.characters(kind, value)
        if ranges is not None:
            return self._character_pattern(ranges)
        if kind == "BRANCH":
            branches = [self.sequence(branch, is_first, is_last) for branch in value[1]]
            return f"({'|'.join(branches)})"
        if kind in _REPEATS:
            if self._end_marker and (run := self._run_without_marker(value)):
                return run
            inner = self.sequence(value[2], is_first=False, is_last=False)
            return self._repeat(f"({inner})", *_counts(value)) if inner else ""
        is_outer = (is_first and "BEGINNING" in str(value)) or (is_last and "END" in str(value))
        if kind == "AT" and is_outer:
            return ""
        raise NotRegularError(
            "look-arounds, back-references, inner anchors and local flags cannot be enforced"
        )

    def _run_without_marker(self, repeated: Any) -> str | None:
        """The pattern for a repeat such as `.*` or `.+`, if its class could spell the marker."""
        min_count, max_count = _counts(repeated)
        items = _ungrouped(repeated[2])
        if min_count > 1 or max_count is not None or len(items) != 1:
            return None
        characters = self.characters(*items[0])
        if characters is None or without(ranges_of(self._end_marker), characters):
            return None
        return text_without(self._end_marker, characters, may_be_empty=not min_count)

    def _repeat(self, atom: str, min_count: int, max_count: int | None) -> str:
        if self._unrolls:
            return repeat(atom, min_count, max_count)
        if max_count is None and min_count > 1:
            return f"{atom}{{{min_count},}}"
        return _counted(atom, min_count, max_count)

    def _class(self, members: Any) -> Ranges:
        is_negated = str(members[0][0]) == "NEGATE"
        ranges: Ranges = []
        for kind, value in members[1:] if is_negated else members:
            if str(kind) == "CATEGORY":
                ranges += _category(str(value), is_in_negated_class=is_negated)
            elif str(kind) == "RANGE":
                ranges += self._case_folded([value])
            else:
                ranges += self._case_folded([(value, value)])
        categories = {str(value) for kind, value in members if str(kind) == "CATEGORY"}
        if categories >= {"CATEGORY_SPACE", "CATEGORY_NOT_SPACE"}:  # Whatever counts as a space.
            ranges = all_but([])
        return self._negated(ranges) if is_negated else ranges

    def _case_folded(self, ranges: Ranges) -> Ranges:
        if not self._ignores_case:
            return ranges
        self._num_folded += sum(high - low for low, high in ranges)
        if self._num_folded > _MAX_FOLDED:
            raise NotRegularError("classes this large cannot be enforced where case is ignored")
        return in_either_case(ranges)

    def _negated(self, ranges: Ranges) -> Ranges:
        if self._ignores_case:
            raise NotRegularError("a negated class cannot be enforced where case is ignored")
        return all_but(ranges)


def _category(category: str, is_in_negated_class: bool) -> Ranges:
    """The set of a category such as CATEGORY_DIGIT or CATEGORY_NOT_SPACE."""
    name = category.rpartition("_")[2]
    is_complement = "NOT" in category
    ranges = _CATEGORIES[name]
    # Where white space is forbidden, all that any engine takes for it must be.
    if name == "SPACE" and is_complement != is_in_negated_class:
        ranges = ranges + _OTHER_SPACES
    return all_but(ranges) if is_complement else ranges
