"""Limits on what a request's JSON may hold, which are checked before it is parsed.

A parser holds the interpreter's lock until it has built every value, even in a thread. So only a
limit on their number keeps one body from stopping all streams.
"""

from collections.abc import Iterator

from appliance.frontend.inputs import limits

_CHUNK_BYTES = 64 << 10


class JsonBudget:
    """The JSON that one request may still have parsed: its body, then any inside its strings."""

    def __init__(self, max_body_bytes: int = 0) -> None:
        """The limits grow with a body limit that is above the default."""
        self.max_values = max(limits.MAX_JSON_VALUES, max_body_bytes // 8)
        self._max_nodes = max(limits.MAX_JSON_NODES, max_body_bytes // 64)
        self._num_values = 0
        self._num_nodes = 0

    def charge(self, text: bytes) -> None:
        """Counts a JSON text. Raises ValueError as soon as a limit is passed."""
        for syntax in _outside_strings(text):
            self._num_values += syntax.count(b",")
            self._num_nodes += syntax.count(b"{") + syntax.count(b"[") + syntax.count(b":")
            if self._num_nodes > self._max_nodes:
                raise ValueError(
                    f"the request has more objects, lists and fields than the limit of "
                    f"{self._max_nodes:,}: send fewer messages, blocks or prompts"
                )
            if self._num_values >= self.max_values:
                raise ValueError(
                    f"the request has more values than the limit of {self.max_values:,}: "
                    "send fewer at once"
                )


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """The text without its strings, in pieces that are each quick to make."""
    is_in_string = False
    open_escape = b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = open_escape + text[start : start + _CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        yield b"".join(pieces[1::2] if is_in_string else pieces[::2])
        if len(pieces) % 2 == 0:
            is_in_string = not is_in_string
