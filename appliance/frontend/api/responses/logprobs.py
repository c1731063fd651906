"""The logprobs of a response, which cover its text and neither its reasoning nor its calls."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from appliance.frontend.api.openai.logprobs import Logprobs
from appliance.frontend.generation.choice import Choice


class TextLogprobs:
    """Finds the tokens behind each new piece of a reply's text, and gives each token once."""

    def __init__(self, logprobs: Logprobs) -> None:
        self._logprobs = logprobs
        self._span_index = 0
        self._position = 0  # In the choice's text, before it is parsed.
        self._next_token = 0

    def advance(self, choice: Choice, text: str) -> list[dict[str, Any]]:
        """The logprobs for the next piece of text."""
        offsets = choice.offsets
        entries = []
        for span in self._spans(choice, text):
            first = bisect_left(offsets, span.start)
            if first == bisect_right(offsets, span.start):  # The span starts inside a token.
                first -= 1
            tokens = slice(max(first, self._next_token), bisect_left(offsets, span.stop))
            self._next_token = tokens.stop
            described = self._logprobs.for_chat(choice.tokens[tokens], choice.logprobs[tokens])
            entries += described["content"]
        return entries

    def _spans(self, choice: Choice, text: str) -> Iterator[range]:
        """Where in the choice's text the next piece of the parsed text came from."""
        spans = choice.parser.text_spans if choice.parser else [range(len(choice.text))]
        num_left = len(text)
        while num_left:
            span = spans[self._span_index]
            start = max(self._position, span.start)
            if start >= span.stop:
                self._span_index += 1
                continue
            self._position = min(span.stop, start + num_left)
            num_left -= self._position - start
            yield range(start, self._position)
