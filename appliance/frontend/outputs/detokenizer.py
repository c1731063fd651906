"""The one pipeline from tokens to text: bytes, characters, stop strings."""

import codecs
from bisect import bisect_left
from dataclasses import dataclass

from appliance.frontend.outputs.stop_patterns import REACH, StopPatterns
from appliance.frontend.outputs.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class TextOptions:
    stops: tuple[str, ...] = ()  # Sorted, and none is empty.
    keep_stop: bool = False
    skip_special: bool = True
    min_tokens: int = 0  # No stop string ends the text before this many tokens.
    patterns: StopPatterns | None = None
    marker_ids: frozenset[int] = frozenset()  # Special tokens that are never skipped.


class TextStream:
    """`text` only grows, and never holds part of a character or the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.text = ""
        self.offsets: list[int] = []  # Where each token begins, counting text that was cut.
        self.matched_stop: str | None = None
        self._vocabulary = vocabulary
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int, is_stop: bool = False) -> None:
        options = self._options
        self.offsets.append(len(self.text) + len(self._held))
        hidden = options.skip_special and token in self._vocabulary.special_ids
        if (hidden and token not in options.marker_ids) or (is_stop and not options.keep_stop):
            return
        piece = self._decoder.decode(self._vocabulary.bytes_of(token))
        if options.stops or options.patterns:
            self._scan(piece)
        else:
            self.text += piece

    def close(self) -> None:
        if self.matched_stop is None:
            self.text += self._held + self._decoder.decode(b"", final=True)
            self._held = ""

    def _scan(self, piece: str) -> None:
        options, seen = self._options, len(self._held)
        window = self._held + piece
        found = [
            (start + len(stop), start, stop)
            for stop in options.stops
            if (start := window.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        safe = next((i for i in range(len(window)) if self._begins_stop(window[i:])), len(window))
        if options.patterns:
            before = self.text[-REACH:]
            open_at, spans = options.patterns.search(before + window, len(before))
            spans = [(start - len(before), end - len(before)) for start, end in spans]
            found += [(end, start, window[start:end]) for start, end in spans]
            safe = len(window) if spans else min(safe, max(open_at - len(before), 0))
        if found and len(self.offsets) >= options.min_tokens:
            # The stop that is complete first wins, wherever the tokens were cut.
            end, start, self.matched_stop = min(found)
            self.text += window[: end if options.keep_stop else start]
            return
        self.text += window[:safe]
        self._held = window[safe:]

    def _begins_stop(self, text: str) -> bool:
        stops = self._options.stops
        at = bisect_left(stops, text)
        return at < len(stops) and stops[at].startswith(text)
