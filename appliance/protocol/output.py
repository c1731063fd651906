"""The outputs that the engine reports for a sequence."""

from enum import StrEnum

from msgspec import Struct


class FinishReason(StrEnum):
    """Why a sequence ended."""

    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class TokenLogprobs(Struct, frozen=True, array_like=True, gc=False):
    """A token's logprob, and the likeliest tokens at its position, best first."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    requested_logprobs: list[float]  # Of `LogprobOptions.ids`.
    rank: int = 0  # The likeliest token's is 1. It is 0 without `LogprobOptions.with_ranks`.


class Output(Struct, array_like=True, gc=False):
    """The tokens and other results that one step added to one sequence.

    A sequence's last output, and only that, has `finish`.
    """

    id: int
    tokens: list[int]
    cached_tokens: int  # The prompt's tokens that hit the prefix cache.
    finish: FinishReason | None = None
    # One for each of `tokens`. A request with `LogprobOptions.ids` gets one even with no token.
    logprobs: list[TokenLogprobs] | None = None
    # Only the sample that computed the prompt has these, and not its siblings.
    prompt_logprobs: list[TokenLogprobs] | None = None
    hidden: bytes = b""  # Hidden states: [positions, hidden] in float32.
    admitted: bool = False  # The sequence has left the queue, for the first time.
    drafts: int = 0  # Draft tokens that the step verified. All but one of `tokens` were accepted.
    preemptions: int = 0  # So far. Not only with `finish`, since the engine may die before it.
    prompt_tokens: int = 0  # Computed or cached so far. Set with `finish`, and after each chunk.
    # With `FinishReason.ERROR`. An empty message means that the model gave no finite logit.
    error: str = ""
    is_refusal: bool = False  # The request is at fault, and not the server.
    is_partners: bool = False  # The other disaggregated worker is at fault, or the link to it.
    routed_experts: bytes = b""  # [positions, layers, top-k] in int32.
