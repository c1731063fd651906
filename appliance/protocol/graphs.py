"""The names of CUDA graphs, and rank 0's choice among them, which travels with each step."""

from typing import NamedTuple


class GraphShape(NamedTuple):
    """A graph's name: all that two steps must have in common to replay it."""

    num_tokens: int
    is_piecewise: bool  # Attention runs outside the graphs.
    has_lora: bool = False
    attention_key: tuple[int, ...] = ()
    num_kept_rows: int = 0


class GraphChoice(NamedTuple):
    """What every rank does with its graphs in one step."""

    shape: GraphShape
    replays: bool  # Otherwise the step runs kernel by kernel.
    captures: GraphShape | None = None  # After the step.
    evicts: GraphShape | None = None  # After that.
