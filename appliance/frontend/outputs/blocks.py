"""A reply as content blocks that start, grow and stop, as Messages and Responses send it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from appliance.frontend.generation.choice import Choice
from appliance.frontend.outputs.parsers.parts import Part, merged
from appliance.frontend.outputs.renderer import StreamCursor

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """One stretch of reasoning or of text, or one tool call, whose text is its arguments."""

    index: int
    kind: BlockKind
    id: str
    name: str = ""  # Of the tool.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    """A change to one block. Only a `delta` has text."""

    type: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class BlockBuilder:
    """Turns a choice's growing output into blocks."""

    def __init__(self, id_prefix: str, shows_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self._id_prefix = id_prefix
        self._shows_reasoning = shows_reasoning
        self._cursor = StreamCursor()
        self._num_parts_seen = 0
        self._is_open = False

    def advance(self, choice: Choice) -> Iterator[BlockEvent]:
        """The events for what the choice has gained since the last call."""
        for kind, text in merged(self._new_parts(choice)):
            if kind == "call":
                yield from self._start(kind, name=text)
                continue
            if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                yield from self._start(kind)
            self.blocks[-1].pieces.append(text)
            yield BlockEvent("delta", self.blocks[-1], text)
        if choice.finish_reason:
            yield from self._stop()

    def catch_up(self, choice: Choice) -> None:
        """Brings `blocks` up to date, for a reply that sends no events."""
        for _ in self.advance(choice):
            pass

    def _new_parts(self, choice: Choice) -> list[Part]:
        if not choice.parser:
            text = self._cursor.advance(choice).text
            return [Part("text", text)] if text else []
        parts = choice.parts[self._num_parts_seen :]
        self._num_parts_seen += len(parts)
        return [part for part in parts if self._shows_reasoning or part.kind != "reasoning"]

    def _start(self, kind: BlockKind, name: str = "") -> Iterator[BlockEvent]:
        yield from self._stop()
        index = len(self.blocks)
        self.blocks.append(Block(index, kind, f"{self._id_prefix}{index:02x}", name))
        self._is_open = True
        yield BlockEvent("start", self.blocks[-1])

    def _stop(self) -> Iterator[BlockEvent]:
        if self._is_open:
            self._is_open = False
            yield BlockEvent("stop", self.blocks[-1])
