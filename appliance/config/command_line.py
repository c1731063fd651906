"""Splits a command line into flags with their values, and positional arguments."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from appliance.config.errors import StartError

_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n")


class Arity(Enum):
    """How many of the words after a flag are its values."""

    SWITCH = auto()  # None, or a boolean.
    ONE = auto()
    MANY = auto()  # All up to the next flag.


@dataclass
class CommandLine:
    """The known flags with their values, in order, and the words that no flag took."""

    flags: list[tuple[str, list[str]]] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


class _RecordFlag(argparse.Action):
    """Appends a flag to the `CommandLine` that stands in for argparse's namespace."""

    def __call__(self, _: Any, line: Any, values: Any, option_string: str | None = None) -> None:
        line.flags.append((option_string, values))


def split_command_line(args: Sequence[str], arities: Mapping[str, Arity]) -> CommandLine:
    """Splits `args`, given the arity of each known flag by its spelling, such as `--port`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for spelling, arity in arities.items():
        parser.add_argument(spelling, action=_RecordFlag, nargs="*" if arity is Arity.MANY else 1)
    try:
        line, others = parser.parse_known_args(_normalize(args, arities), CommandLine())
    except argparse.ArgumentError as error:
        raise StartError(f"{error.argument_name} needs a value") from None
    line.others = others
    return line


def _normalize(args: Sequence[str], arities: Mapping[str, Arity]) -> list[str]:
    """Rewrites what argparse cannot read: `--no_auth`, `--no-auth false` and `--api-key -x`."""
    words: list[str] = []
    for word in args:
        if word == "--":  # Typer removes it too.
            continue
        previous = arities.get(words[-1]) if words else None
        is_switch_value = previous is Arity.SWITCH and word.lower() in _BOOLEANS
        if word.startswith("--"):
            spelling, equals, value = word.partition("=")
            words.append(spelling.lower().replace("_", "-") + equals + value)
        elif is_switch_value or (previous is Arity.ONE and word.startswith("-")):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return [f"{word}=true" if arities.get(word) is Arity.SWITCH else word for word in words]
