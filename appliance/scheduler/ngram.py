"""Guesses that a text goes on as it did the last time that it ended in the same tokens."""

from dataclasses import dataclass

_SEARCHED = 8  # The longest ending that is looked for. A match may grow past it.
_DISTINCT = 12  # Longer matches have the same odds.
_WINDOW = 1 << 15  # Tokens that are searched, which bounds the time of a miss.


@dataclass(slots=True)
class Odds:
    """How often a kind of guess has been right of late."""

    chance: float
    memory: int  # Guesses, roughly.
    _seen: int = 2  # The first estimate counts as this many.

    def learn(self, is_right: bool) -> None:
        self._seen = min(self._seen + 1, self.memory)
        self.chance += (is_right - self.chance) / self._seen


def first_odds() -> list[Odds]:
    """By the length of the match."""
    return [Odds(length / (length + 2), memory=100) for length in range(_DISTINCT + 1)]


class Lookup:
    """Of one sequence. It learns from every token, whether or not its guess was made a draft."""

    def __init__(self, tokens: list[int], odds: list[Odds]) -> None:
        self._tokens = tokens  # The sequence's own list, which grows.
        self._odds = odds
        self._text = ""  # A character for each token, since strings are searched in C.
        self._source = 0  # Where the match goes on.
        self._matched = 0

    def guess(self, count: int) -> list[tuple[int, float]]:
        """The next tokens, each with the chance that it is right if those before it are."""
        if len(self._text) < len(self._tokens):
            self._catch_up()
        if not self._matched:
            return []
        period, guesses = len(self._tokens) - self._source, []
        for index in range(count):
            odds = self._odds[min(self._matched + index, _DISTINCT)]
            guesses.append((self._tokens[self._source + index % period], odds.chance))
        return guesses

    def _catch_up(self) -> None:
        new = self._tokens[len(self._text) :]
        for token in new:
            if not self._matched:
                break
            is_right = token == self._tokens[self._source]
            self._odds[min(self._matched, _DISTINCT)].learn(is_right)
            self._source, self._matched = self._source + 1, (self._matched + 1) * is_right
        self._text += "".join(map(chr, new))
        if self._matched < _SEARCHED:
            self._search()

    def _search(self) -> None:
        text, self._matched = self._text, 0
        self._source, floor = len(text) - 1, max(len(text) - _WINDOW, 0)
        for size in range(1, _SEARCHED + 1):
            if (start := text.rfind(text[-size:], floor, self._source)) < 0:
                break
            self._source, self._matched = start + size, size
