"""What a route asks for, and the checked job that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.fields import SamplingFields
from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.parsers.message import ParserConfig
from appliance.protocol.request import LogprobOptions, Request

HiddenPositions = Literal["none", "last", "all"]  # Which positions' hidden states a reply carries.


class FieldValue(NamedTuple):
    """A value with the field that it came from, for errors."""

    field: str
    value: Any


_NO_MINIMUM = FieldValue("min_tokens", 0)


@dataclass(frozen=True, slots=True)
class JobSpec:
    """What a route wants for one prompt."""

    model: SelectedModel
    prompt: FieldValue  # Token ids.
    fields: SamplingFields
    max_tokens: FieldValue  # None: `default_tokens`.
    min_tokens: FieldValue = _NO_MINIMUM
    default_tokens: int | None = None  # None: until the context is full.
    seed: int | None = None
    logprob_options: LogprobOptions | None = None
    echo: bool = False
    salt: tuple[str, ...] = ()
    priority: int = 0
    parser_config: ParserConfig | None = None  # Only a reply to a conversation is parsed.
    turn: SessionTurn | None = None
    embeddings: bytes = b""
    hidden: HiddenPositions = "none"
    returns_routed_experts: bool = False
    media: Sequence[ProcessedMedia] = ()
    may_reason: bool = False  # Of a raw prompt: its reply may begin with a thought.
    may_truncate: bool = True  # --allow-auto-truncate may cut its prompt's end.


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, ready for the engine but for its id."""

    request: Request
    text: TextOptions
    model: str
    has_default_length: bool = False  # It named no `max_tokens`, so a quota may shorten it.
    grammar: OutputGrammar | None = None
    parser_config: ParserConfig | None = None
    turn: SessionTurn | None = None
    hidden: HiddenPositions = "none"
    hidden_size: int = 0
    experts_per_token: int = 0  # The experts that one position has, in all layers.
    is_truncated: bool = False  # Its prompt's end was cut.

    @property
    def is_prefill_only(self) -> bool:
        return self.request.bootstrap_room is not None and not self.request.bootstrap_room.peer

    @property
    def is_decode_only(self) -> bool:
        return self.request.bootstrap_room is not None and bool(self.request.bootstrap_room.peer)


def truncation_headers(jobs: Sequence[Job]) -> dict[str, str]:
    """The header that tells a caller how many of its prompts were cut."""
    count = sum(job.is_truncated for job in jobs)
    return {"x-truncated-prompts": str(count)} if count else {}
