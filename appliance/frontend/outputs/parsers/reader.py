"""A cursor over text that is still growing.

A parser is a generator that calls these methods with `yield from`. Each waits until the text so far
settles its answer, so no parser can depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
ParseStep = Generator[None, None, T]  # It yields while it waits for more text, and returns a T.
Sink = Callable[[str], object]  # It is given text as soon as that is read.

_SPACE = re.compile(r"\s*")


class Reader:
    """The text so far, a position in it, and whether any more will come."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_final = False

    def peek(self, *literals: str) -> ParseStep[str | None]:
        """The longest of the literals that comes next, if any does."""
        longest = max(map(len, literals), default=0)
        while True:
            rest = self.text[self.position : self.position + longest]
            if self.is_final or not any(s != rest and s.startswith(rest) for s in literals):
                return max(filter(rest.startswith, literals), key=len, default=None)
            yield

    def take(self, *literals: str) -> ParseStep[str | None]:
        """Takes the longest of the literals that comes next, if any does."""
        found = yield from self.peek(*literals)
        self.position += len(found or "")
        return found

    def take_words(self, literal: str) -> ParseStep[bool]:
        """Takes a literal's words, with any white space before each. A failure takes part."""
        for word in literal.split():
            yield from self.take_space()
            if not (yield from self.take(word)):
                return False
        return True

    def try_words(self, literal: str) -> ParseStep[bool]:
        """Takes a literal's words as `take_words` does, but nothing unless all are there."""
        start = self.position
        is_found = yield from self.take_words(literal)
        if not is_found:
            self.position = start
        return is_found

    def take_space(self) -> ParseStep[str]:
        return self.take_while(_SPACE)

    def take_while(self, characters: re.Pattern[str], sink: Sink | None = None) -> ParseStep[str]:
        """Takes the whole run that a pattern such as `[a-z]*` matches."""
        start = self.position
        while True:
            match = characters.match(self.text, self.position)
            assert match
            self.position = match.end()
            if sink and match[0]:
                sink(match[0])
            if self.is_final or self.position < len(self.text):
                return self.text[start : self.position]
            yield

    def take_character(self) -> ParseStep[str]:
        """Takes one character, or returns "" at the end of the text."""
        while not self.is_final and self.position == len(self.text):
            yield
        found = self.text[self.position : self.position + 1]
        self.position += len(found)
        return found

    def take_until(self, markers: Collection[str], sink: Sink) -> ParseStep[str | None]:
        """Passes text on up to the first of the markers, which it returns but does not take."""
        first_characters = "".join(re.escape(marker[0]) for marker in markers)
        plain = re.compile(f"[^{first_characters}]*" if markers else "(?s).*")
        while True:
            yield from self.take_while(plain, sink)
            marker = yield from self.peek(*markers)
            if marker:
                return marker
            character = yield from self.take_character()
            if not character:
                return None
            sink(character)

    def take_through(self, markers: Collection[str], sink: Sink) -> ParseStep[str | None]:
        """Passes text on up to the first of the markers, which it takes and returns."""
        marker = yield from self.take_until(markers, sink)
        self.position += len(marker or "")
        return marker
