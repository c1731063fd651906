"""The incremental detokenizer: from tokens to bytes to characters, up to a stop string."""

import codecs
from bisect import bisect_left
from dataclasses import dataclass

from appliance.frontend.outputs.stop_patterns import MAX_MATCH_LENGTH, StopPatterns
from appliance.frontend.outputs.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class TextOptions:
    """A request's settings for detokenizing and for stop strings."""

    stops: tuple[str, ...] = ()  # Sorted, and none is empty.
    keep_stop: bool = False
    skip_special: bool = True
    min_tokens: int = 0  # No stop string ends the text before this many tokens.
    patterns: StopPatterns | None = None
    marker_ids: frozenset[int] = frozenset()  # Special tokens that are never skipped.


class TextStream:
    """The text of one sequence, as its tokens arrive.

    `text` only grows, and never holds part of a character or the start of a stop string.
    """

    def __init__(self, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.text = ""
        self.offsets: list[int] = []  # Where each token begins, counting text that was cut.
        self.matched_stop: str | None = None
        self._vocabulary = vocabulary
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # Decoded text that may yet turn out to begin a stop.

    def push(self, token: int, is_stop: bool = False) -> None:
        """Adds a token. `is_stop` says that it is a stop token, whose text is usually left out."""
        options = self._options
        self.offsets.append(len(self.text) + len(self._held))
        is_skipped = options.skip_special and token in self._vocabulary.special_ids
        if (is_skipped and token not in options.marker_ids) or (is_stop and not options.keep_stop):
            return
        piece = self._decoder.decode(self._vocabulary.bytes_of(token))
        if options.stops or options.patterns:
            self._scan(piece)
        else:
            self.text += piece

    def close(self) -> None:
        """Ends the text, and releases what was held back."""
        if self.matched_stop is None:
            self.text += self._held + self._decoder.decode(b"", final=True)
            self._held = ""

    def _scan(self, piece: str) -> None:
        """Adds text up to a stop, and holds back any end that may begin one."""
        options = self._options
        num_searched = len(self._held)
        window = self._held + piece
        matches = []  # The end and the start of each, within the window.
        for stop in options.stops:
            start = window.find(stop, max(num_searched - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start))
        safe_length = self._first_partial_stop(window)
        if options.patterns:
            context = self.text[-MAX_MATCH_LENGTH:]
            partial_start, spans = options.patterns.search(context + window, len(context))
            matches += [(end - len(context), start - len(context)) for start, end in spans]
            if spans:
                safe_length = len(window)
            else:
                safe_length = min(safe_length, max(partial_start - len(context), 0))
        if matches and len(self.offsets) >= options.min_tokens:
            # The stop that is complete first wins, wherever the tokens were cut.
            end, start = min(matches)
            self.matched_stop = window[start:end]
            self.text += window[: end if options.keep_stop else start]
            return
        self.text += window[:safe_length]
        self._held = window[safe_length:]

    def _first_partial_stop(self, text: str) -> int:
        """The first index from which the text is the start of a stop string, or else its length."""
        stops = self._options.stops
        for start in range(len(text)):
            tail = text[start:]
            index = bisect_left(stops, tail)
            if index < len(stops) and stops[index].startswith(tail):
                return start
        return len(text)
