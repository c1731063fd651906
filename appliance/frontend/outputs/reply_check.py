"""Checks a finished reply against its schemas, on the event loop and in short time slices."""

import asyncio
import logging
import re
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field, replace
from time import thread_time
from typing import Any, NamedTuple, Self

from appliance.frontend.inputs.constraints.validation import (
    PatternTooLargeError,
    ValidationSteps,
    Validator,
    read_json,
)
from appliance.frontend.outputs.parsers.message import MessageParser, ParserConfig
from appliance.frontend.outputs.parsers.parts import ParsedMessage

log = logging.getLogger(__name__)
_SLICE_SECONDS = 0.001  # Of CPU time, as is the next.
_MAX_SECONDS = 2.0
_CHARACTERS_PER_STEP = 1024  # Of parsing.


class _Structure(NamedTuple):
    """A JSON value between two markers."""

    begin: str
    validator: Validator
    end: str


class StructureCheck:
    """The check of a structural tag's structures, which may stand anywhere in free text."""

    def __init__(self, tag: dict[str, Any], unenforced: Collection[str]) -> None:
        self._triggers = tag["triggers"]
        self._structures = [
            _Structure(
                one["begin"], Validator(one["content"]["json_schema"], unenforced), one["end"]
            )
            for one in tag["tags"]
        ]

    def check(self, text: str) -> ValidationSteps:
        """The steps of checking each structure in the text. Several may begin alike."""
        triggers = re.compile("|".join(map(re.escape, self._triggers)))
        position = 0
        while position < len(text):
            trigger = triggers.search(text, position)
            if not trigger:
                break
            violation = None
            position = trigger.start() + 1
            for begin, validator, end in self._structures:
                if not text.startswith(begin, trigger.start()):
                    continue
                value_start = trigger.start() + len(begin)
                violation, value_end = yield from _check_value(validator, text, value_start)
                if not violation and text.startswith(end, value_end):
                    position = max(position, value_end + len(end))
                    break
                violation = violation or "lacks its end"
            if violation:
                return f"a structure {violation}"
            yield
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyCheck:
    """The schemas that a reply's grammar claims to enforce."""

    answer: Validator | None = None
    structures: StructureCheck | None = None
    tools: Mapping[str, Validator] = field(default_factory=dict)
    parser_config: ParserConfig = field(default_factory=ParserConfig)

    def parsed_with(self, config: ParserConfig) -> Self:
        """The check of replies that are parsed so. It always sets their reasoning apart."""
        calls_come_first = config.calls_come_first or self.answer is not None
        config = replace(config, separates_reasoning=True, calls_come_first=calls_come_first)
        return replace(self, parser_config=config)

    async def find_violation(self, text: str, is_complete: bool) -> str | None:
        """How the reply is invalid, if it is. `is_complete` is False if the caller's stop cut it.

        A reply that is too costly to check passes, since its grammar has constrained it.
        """
        steps = self._check(text, is_complete)
        seconds_spent = 0.0
        try:
            while seconds_spent < _MAX_SECONDS:
                began = thread_time()
                while thread_time() - began < _SLICE_SECONDS:
                    next(steps)
                seconds_spent += thread_time() - began
                await asyncio.sleep(0)
        except StopIteration as end:
            violation: str | None = end.value
            return violation
        except (PatternTooLargeError, RecursionError, ArithmeticError):
            pass
        log.warning("A reply was too costly to check against its schema")
        return None

    def _check(self, text: str, is_complete: bool) -> ValidationSteps:
        message = yield from self._parse(text)
        for name, arguments in message.calls:
            if name in self.tools:
                violation = yield from _check_text(self.tools[name], arguments)
                if violation:
                    return f"the call of {name} {violation}"
        if message.calls or not is_complete:
            return None
        toolset = self.parser_config.toolset
        if toolset and toolset.is_required:
            return "it lacks the call that tool_choice requires"
        if self.answer:
            violation = yield from _check_text(self.answer, message.text)
            if violation:
                return f"it {violation}"
        if self.structures:
            return (yield from self.structures.check(message.text))
        return None

    def _parse(self, text: str) -> Generator[None, None, ParsedMessage]:
        if not self.parser_config.is_needed:
            return ParsedMessage(text=text)
        parser = MessageParser(self.parser_config)
        for end in range(_CHARACTERS_PER_STEP, len(text), _CHARACTERS_PER_STEP):
            parser.advance(text[:end], is_final=False)
            yield
        parser.advance(text, is_final=True)
        return ParsedMessage.from_parts(parser.parts)


def _check_text(validator: Validator, text: str) -> ValidationSteps:
    """The steps of checking a text that should be one JSON value."""
    text = text.strip()
    violation, end = yield from _check_value(validator, text, 0)
    if not violation and end < len(text):
        return "is not JSON"
    return violation


def _check_value(
    validator: Validator, text: str, start: int
) -> Generator[None, None, tuple[str | None, int]]:
    """What is wrong with the value that begins at `start`, if anything, and where it ends."""
    try:
        value, end = read_json(text, start)
    except ValueError:
        return "is not JSON", start
    keyword = yield from validator.validate(value)
    return (f"breaks its schema's {keyword}" if keyword else None), end
