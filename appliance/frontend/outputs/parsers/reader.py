"""Reads text that is still growing.

A parser is a generator that calls these methods with `yield from`. Each waits until the text so
far settles its answer, so no parser can depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self, *literals: str) -> Step[str | None]:
        """The longest of them that comes next."""
        longest = max(map(len, literals), default=0)
        while True:
            rest = self.text[self.at : self.at + longest]
            if self.ended or not any(s != rest and s.startswith(rest) for s in literals):
                return max(filter(rest.startswith, literals), key=len, default=None)
            yield

    def take(self, *literals: str) -> Step[str | None]:
        found = yield from self.peek(*literals)
        self.at += len(found or "")
        return found

    def loosely(self, literal: str) -> Step[bool]:
        """Takes its words, with any white space before each."""
        for word in literal.split():
            yield from self.space()
            if not (yield from self.take(word)):
                return False
        return True

    def maybe(self, literal: str) -> Step[bool]:
        """As `loosely`, but takes nothing unless all of it is there."""
        start = self.at
        if not (found := (yield from self.loosely(literal))):
            self.at = start
        return found

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Takes as many as there are of one class of characters."""
        start = self.at
        while True:
            match = characters.match(self.text, self.at)
            assert match
            self.at = match.end()
            if sink and match[0]:
                sink(match[0])
            if self.ended or self.at < len(self.text):
                return self.text[start : self.at]
            yield

    def character(self) -> Step[str]:
        """Empty at the end."""
        while not self.ended and self.at == len(self.text):
            yield
        found = self.text[self.at : self.at + 1]
        self.at += len(found)
        return found

    def until(self, markers: Collection[str], sink: Sink) -> Step[str | None]:
        """Passes text on up to the first of the markers, which it returns but does not take."""
        firsts = "".join(re.escape(marker[0]) for marker in markers)
        plain = re.compile(f"[^{firsts}]*" if markers else "(?s).*")
        while True:
            yield from self.run(plain, sink)
            if found := (yield from self.peek(*markers)):
                return found
            if not (character := (yield from self.character())):
                return None
            sink(character)

    def through(self, markers: Collection[str], sink: Sink) -> Step[str | None]:
        found = yield from self.until(markers, sink)
        self.at += len(found or "")
        return found
