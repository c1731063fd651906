"""What the engine reports about a sequence."""

from enum import StrEnum

from msgspec import Struct


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class TokenLogprobs(Struct, frozen=True, array_like=True, gc=False):
    """A token's logprob, and the likeliest tokens at its position, best first."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    requested_logprobs: list[float]  # Of the ids that the request names.


class Output(Struct, array_like=True, gc=False):
    """What one step added to one sequence. The last output, and only that, has `finish`."""

    id: int
    tokens: list[int]
    cached_tokens: int
    finish: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = (
        None  # One for each of `tokens`. Named ids get one even with none.
    )
    prompt_logprobs: list[TokenLogprobs] | None = None  # Only a request's leader has these.
    hidden: bytes = b""  # [positions, hidden] in float32.
    admitted: bool = False  # It has left the queue, for the first time.
    drafts: int = 0  # That the step verified. Each token but the first is one that stood.
    preemptions: int = 0  # So far. Not only with `finish`, since the engine may die before it.
    prompt_tokens: int = 0  # Computed or cached so far. Set with `finish`, and after each chunk.
    # Set with `finish`:
    error: str = ""  # With `Finish.ERROR`. Empty means that the model gave no finite logit.
    is_refusal: bool = False  # The error lies in the request.
    is_partners: bool = False  # The error lies with the other worker, or on the way to it.
    routed_experts: bytes = b""  # Not only with `finish`: [positions, layers, chosen] in int32.
