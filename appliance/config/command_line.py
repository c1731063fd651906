"""Splits a command line into flags with their values, and positional arguments."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n")
_FLAG = re.compile(r"(?P<name>-[\w-]*)(\.(?P<key>[\w.+-]+))?(=(?P<value>.*))?", re.DOTALL)
_SHORT_WITH_NUMBER = re.compile(r"^(-[A-Za-z]+)(?=\d+$)")  # Such as `-O3`.


class Arity(Enum):
    """How many of the words after a flag are its values."""

    SWITCH = auto()  # None, or a boolean.
    ONE = auto()
    MANY = auto()  # All up to the next flag.


class Flag(NamedTuple):
    """One use of a known flag."""

    spelling: str
    values: list[str]  # Empty if a value is missing.


@dataclass
class CommandLine:
    """The known flags in order, the names of unknown ones, and the words that no flag took."""

    flags: list[Flag] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def split_command_line(args: Sequence[str], arities: Mapping[str, Arity]) -> CommandLine:
    """Splits `args`, given the arity of each known flag by its spelling, such as `--port`.

    It goes on past a mistake, as argparse would not, so that all can be reported together.
    """
    line = CommandLine()
    words = deque(word for word in args if word != "--")  # Typer removes it too.
    while words:
        word = words.popleft()
        match = _match_flag(word)
        if not match:
            line.others.append(word)
            continue
        spelling = _spelling(match)
        if spelling not in arities or match.end() < len(match.string):
            line.unknown.append(match["name"])  # Not its values, which may be secrets.
            _take_values(words, Arity.MANY, arities)
            continue
        values = [match["value"]]
        if match["value"] is None:
            values = _take_values(words, Arity.ONE if match["key"] else arities[spelling], arities)
        if match["key"] and values:
            _set_json_key(line, spelling, match["key"], values[0])
        else:
            line.flags.append(Flag(spelling, values))
        if not values and words and not _is_known(words[0], arities):
            words.popleft()  # It may be a secret value that begins with dashes.
    return line


def _match_flag(word: str) -> re.Match[str] | None:
    return _FLAG.match(_SHORT_WITH_NUMBER.sub(r"\1=", word))


def _spelling(match: re.Match[str]) -> str:
    name = match["name"]
    return name.lower().replace("_", "-") if name.startswith("--") else name


def _is_known(word: str, arities: Mapping[str, Arity]) -> bool:
    match = _match_flag(word)
    return match is not None and _spelling(match) in arities


def _take_values(words: deque[str], arity: Arity, arities: Mapping[str, Arity]) -> list[str]:
    """Removes a flag's values from the words that follow it."""
    if arity is Arity.SWITCH:
        return [words.popleft()] if words and words[0].lower() in _BOOLEANS else ["true"]
    if arity is Arity.ONE:  # The value may begin with one dash, as `-1` does.
        is_missing = not words or words[0].startswith("--") or _is_known(words[0], arities)
        return [] if is_missing else [words.popleft()]
    values = []
    while words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values


def _set_json_key(line: CommandLine, spelling: str, path: str, text: str) -> None:
    """Adds vLLM's `--flag.a.b 1` to the flag's JSON, as `{"a": {"b": 1}}`. `b+` extends a list."""
    root: dict[str, Any] = {}
    for earlier in reversed(line.flags):
        if earlier.spelling == spelling and earlier.values:
            parsed = _json_or_text(earlier.values[0])
            if not isinstance(parsed, dict):  # Its value is refused.
                return
            root = parsed
            line.flags.remove(earlier)
            break
    *parents, key = path.removesuffix("+").split(".")
    inner = root
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if path.endswith("+"):
        items = inner[key] if isinstance(inner.get(key), list) else []
        inner[key] = items + [_json_or_text(item) for item in text.split(",")]
    else:
        inner[key] = _json_or_text(text)
    line.flags.append(Flag(spelling, [json.dumps(root)]))


def _json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
