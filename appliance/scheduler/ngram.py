"""N-gram speculation: a text is guessed to go on as it did the last time that it ended alike."""

from dataclasses import dataclass

_MAX_NGRAM = 8  # The longest ending that is looked for. A match may grow past it.
_MAX_RATED_MATCH = 12  # Longer matches share one acceptance rate.
_SEARCHED_TOKENS = 1 << 15  # This bounds the time of a miss.


@dataclass(slots=True)
class AcceptanceRate:
    """A moving average of how often one kind of guess is right."""

    chance: float
    memory: int  # Guesses, roughly.
    _num_seen: int = 2  # The first estimate counts as this many.

    def learn(self, *, is_accepted: bool) -> None:
        self._num_seen = min(self._num_seen + 1, self.memory)
        outcome = 1.0 if is_accepted else 0.0
        self.chance += (outcome - self.chance) / self._num_seen


def initial_match_rates() -> list[AcceptanceRate]:
    """A rate for each length of match."""
    lengths = range(_MAX_RATED_MATCH + 1)
    return [AcceptanceRate(length / (length + 2), memory=100) for length in lengths]


class NgramProposer:
    """The guesses for one sequence.

    It learns from every token, whether or not its guess was made a draft token.
    """

    def __init__(self, tokens: list[int], match_rates: list[AcceptanceRate]) -> None:
        self._tokens = tokens  # The sequence's own list, which grows.
        self._match_rates = match_rates
        self._text = ""  # A character for each token, since strings are searched in C.
        self._source = 0  # The position that follows the earlier occurrence.
        self._match_length = 0

    def guess(self, count: int) -> list[tuple[int, float]]:
        """The next tokens, each with the chance that it is right if those before it are."""
        if len(self._text) < len(self._tokens):
            self._read_new_tokens()
        if not self._match_length:
            return []
        period = len(self._tokens) - self._source  # Past the text's end, the guesses repeat.
        return [
            (self._tokens[self._source + index % period], self._rate(index).chance)
            for index in range(count)
        ]

    def _rate(self, num_more: int) -> AcceptanceRate:
        return self._match_rates[min(self._match_length + num_more, _MAX_RATED_MATCH)]

    def _read_new_tokens(self) -> None:
        new_tokens = self._tokens[len(self._text) :]
        for token in new_tokens:
            if not self._match_length:
                break
            is_right = token == self._tokens[self._source]
            self._rate(0).learn(is_accepted=is_right)
            self._source += 1
            self._match_length = self._match_length + 1 if is_right else 0
        self._text += "".join(map(chr, new_tokens))
        if self._match_length < _MAX_NGRAM:
            self._search()

    def _search(self) -> None:
        """Finds the latest earlier occurrence of the longest ending."""
        text = self._text
        search_from = max(len(text) - _SEARCHED_TOKENS, 0)
        self._match_length = 0
        self._source = len(text) - 1
        for length in range(1, _MAX_NGRAM + 1):
            start = text.rfind(text[-length:], search_from, self._source)
            if start < 0:
                break
            self._source = start + length
            self._match_length = length
