"""A reply as a list of blocks that open, grow and close, as the newer APIs send it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from appliance.frontend.generation.choice import Choice
from appliance.frontend.outputs.parsers.parts import Part, merged
from appliance.frontend.outputs.renderer import StreamCursor


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    id: str
    name: str = ""  # Of the tool.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    what: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class BlockBuilder:
    def __init__(self, seed: str, shows_reasoning: bool = True) -> None:
        """A block's id is `seed` and its index."""
        self.all: list[Block] = []
        self._seed = seed
        self._shows_reasoning = shows_reasoning
        self._cursor, self._parts = StreamCursor(), 0
        self._is_open = False

    def advance(self, choice: Choice) -> Iterator[BlockEvent]:
        """What the choice has gained since the last call."""
        _, text, _ = self._cursor.advance(choice)
        parts = choice.parts[self._parts :] if choice.parser else [Part("text", text)] * bool(text)
        self._parts += len(parts)
        for kind, text in merged(
            p for p in parts if self._shows_reasoning or p.kind != "reasoning"
        ):
            if kind != "arguments" and (
                kind == "call" or not self.all or self.all[-1].kind != kind
            ):
                yield from self._close()
                index, name = len(self.all), text if kind == "call" else ""
                self.all.append(Block(index, kind, f"{self._seed}{index:02x}", name))
                self._is_open = True
                yield BlockEvent("start", self.all[-1])
            if kind != "call":
                self.all[-1].pieces.append(text)
                yield BlockEvent("delta", self.all[-1], text)
        if choice.finish_reason:
            yield from self._close()

    def _close(self) -> Iterator[BlockEvent]:
        if self._is_open:
            self._is_open = False
            yield BlockEvent("stop", self.all[-1])
