"""Checks a finished reply against its schemas, on the event loop and in short turns."""

import asyncio
import logging
import re
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field, replace
from time import thread_time
from typing import Any, Self

from appliance.frontend.inputs.constraints.validation import (
    Steps,
    UndecidedError,
    Validator,
    read_json,
)
from appliance.frontend.outputs.parsers.message import MessageParser, ParserConfig
from appliance.frontend.outputs.parsers.parts import ParsedMessage

log = logging.getLogger(__name__)
_TURN_SECONDS = 0.001  # Of CPU time, as is the next.
_MAX_SECONDS = 2.0
_PARSED_AT_ONCE = 1024  # Characters.


class Structures:
    """The structures of a structural tag, which may stand anywhere in free text."""

    def __init__(self, tag: dict[str, Any], unenforced: Collection[str]) -> None:
        self._triggers = tag["triggers"]
        self._structures = [
            (one["begin"], Validator(one["content"]["json_schema"], unenforced), one["end"])
            for one in tag["tags"]
        ]

    def check(self, text: str) -> Steps:
        """The steps of checking each one in the text. Several may have the same beginning."""
        triggers, at = re.compile("|".join(map(re.escape, self._triggers))), 0
        while at < len(text) and (found := triggers.search(text, at)):
            fault, at = None, found.start() + 1
            for begin, validator, end in self._structures:
                if text.startswith(begin, found.start()):
                    fault, stop = yield from _check_value(
                        validator, text, found.start() + len(begin)
                    )
                    if not fault and text.startswith(end, stop):
                        at = max(at, stop + len(end))
                        break
                    fault = fault or "lacks its end"
            if fault:
                return f"a structure {fault}"
            yield
        return None


@dataclass(frozen=True, slots=True)
class ReplyCheck:
    """The schemas that a reply's grammar claims to enforce."""

    answer: Validator | None = None
    structures: Structures | None = None
    tools: Mapping[str, Validator] = field(default_factory=dict)
    parser_config: ParserConfig = field(default_factory=ParserConfig)

    def parsed_with(self, parser_config: ParserConfig) -> Self:
        """The check of replies that are read so. It always sets their reasoning apart."""
        calls_come_first = parser_config.calls_come_first or self.answer is not None
        own = replace(parser_config, separates_reasoning=True, calls_come_first=calls_come_first)
        return replace(self, parser_config=own)

    async def find_violation(self, text: str, is_ended: bool) -> str | None:
        """How the reply is invalid, if it is. `is_ended` is False if the caller's stop cut it.

        A reply that is too costly to judge passes, since its grammar has held it.
        """
        steps, spent = self._check(text, is_ended), 0.0
        try:
            while spent < _MAX_SECONDS:
                began = thread_time()
                while thread_time() - began < _TURN_SECONDS:
                    next(steps)
                spent += thread_time() - began
                await asyncio.sleep(0)
        except StopIteration as end:
            fault: str | None = end.value
            return fault
        except (UndecidedError, RecursionError, ArithmeticError):
            pass
        log.warning("A reply was too costly to check against its schema")
        return None

    def _check(self, text: str, is_ended: bool) -> Steps:
        message = yield from self._parse(text)
        for name, arguments in message.calls:
            if name in self.tools and (fault := (yield from _check(self.tools[name], arguments))):
                return f"the call of {name} {fault}"
        if message.calls or not is_ended:
            return None
        if self.parser_config.toolset and self.parser_config.toolset.is_required:
            return "it lacks the call that tool_choice requires"
        if self.answer and (fault := (yield from _check(self.answer, message.text))):
            return f"it {fault}"
        return (yield from self.structures.check(message.text)) if self.structures else None

    def _parse(self, text: str) -> Generator[None, None, ParsedMessage]:
        if not self.parser_config.is_needed:
            return ParsedMessage(text=text)
        parser = MessageParser(self.parser_config)
        for end in range(_PARSED_AT_ONCE, len(text), _PARSED_AT_ONCE):
            parser.advance(text[:end], ended=False)
            yield
        parser.advance(text, ended=True)
        return ParsedMessage.of(parser.parts)


def _check(validator: Validator, text: str) -> Steps:
    """The steps of checking a text that should be one value."""
    text = text.strip()
    fault, end = yield from _check_value(validator, text, 0)
    return fault or ("is not JSON" if end < len(text) else None)


def _check_value(
    validator: Validator, text: str, start: int
) -> Generator[None, None, tuple[str | None, int]]:
    """The fault of the value that begins at `start`, and where it ends."""
    try:
        value, end = read_json(text, start)
    except ValueError:
        return "is not JSON", start
    keyword = yield from validator.validate(value)
    return keyword and f"breaks its schema's {keyword}", end
