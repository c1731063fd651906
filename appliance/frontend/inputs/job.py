"""What a route asks for one prompt, and the validated job that this becomes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

from appliance.access.amounts import NO_PRICES, Prices
from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.fields import SamplingFields
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.parsers.message import ParserConfig
from appliance.protocol.request import LogprobOptions, Request

HiddenPositions = Literal["none", "last", "all"]  # Whose hidden states a reply carries.


class FieldValue(NamedTuple):
    """A value with the name of the field that it came from, for errors."""

    field: str
    value: Any


_NO_MINIMUM = FieldValue("min_tokens", 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSpec:
    """What a route asks for one prompt, in the same form for every API. `JobBuilder` checks it."""

    model: SelectedModel
    prompt: FieldValue  # Token ids.
    sampling: SamplingFields
    max_tokens: FieldValue  # None: `default_max_tokens`.
    min_tokens: FieldValue = _NO_MINIMUM
    default_max_tokens: int | None = None  # None: until the context is full.
    seed: int | None = None
    logprob_options: LogprobOptions | None = None
    echo: bool = False  # The reply repeats the prompt.
    salt: tuple[str, ...] = ()  # For the prefix cache.
    priority: int = 0
    parser_config: ParserConfig | None = None  # Only a chat request has one.
    session_turn: SessionTurn | None = None
    embeddings: bytes = b""
    hidden: HiddenPositions = "none"
    returns_routed_experts: bool = False
    media: Sequence[ProcessedMedia] = ()
    may_reason: bool = False  # For a raw prompt: its reply may begin with reasoning.
    may_truncate: bool = True  # --allow-auto-truncate may cut its prompt's end.
    may_shorten_output: bool = False  # A `max_tokens` that does not fit is clamped.


@dataclass(frozen=True, slots=True)
class Job:
    """One validated prompt: the engine's request, less its id, and how to read its outputs."""

    request: Request
    text_options: TextOptions
    model: str
    _: KW_ONLY
    prices: Prices = NO_PRICES
    has_default_length: bool = False  # It named no `max_tokens`, so a quota may shorten it.
    grammar: OutputGrammar | None = None
    parser_config: ParserConfig | None = None
    session_turn: SessionTurn | None = None
    hidden: HiddenPositions = "none"
    hidden_size: int = 0
    experts_per_token: int = 0  # Routed experts, in all layers.
    is_truncated: bool = False  # Its prompt's end was cut.

    @property
    def is_prefill_only(self) -> bool:
        """Whether this is a prefill worker's part of a disaggregated request."""
        room = self.request.bootstrap_room
        return room is not None and not room.peer

    @property
    def is_decode_only(self) -> bool:
        """Whether this is a decode worker's part of a disaggregated request."""
        room = self.request.bootstrap_room
        return room is not None and bool(room.peer)

    def with_request(self, **changes: Any) -> "Job":
        """A copy whose request has these fields changed."""
        return replace(self, request=msgspec.structs.replace(self.request, **changes))


def truncation_headers(jobs: Sequence[Job]) -> dict[str, str]:
    """The header that tells a caller how many of its prompts were cut."""
    num_truncated = len([job for job in jobs if job.is_truncated])
    return {"x-truncated-prompts": str(num_truncated)} if num_truncated else {}
