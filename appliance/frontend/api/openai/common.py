"""The request fields and the reply's envelope that chat and text completions share."""

import time
from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.bootstrap_rooms import Hosts, Ports, Rooms
from appliance.frontend.inputs.fields import (
    Label,
    Priority,
    SamplingFields,
    Seed,
    TokenCount,
    TopCount,
)
from appliance.frontend.inputs.job import FieldValue, JobSpec
from appliance.frontend.inputs.replica_routing import Rank
from appliance.frontend.inputs.sessions import SessionParams, SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.web.errors import invalid


class StreamOptions(Body):
    """When a stream reports its usage."""

    hints = frozenset(["include_obfuscation"])

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SamplingFields):
    """The fields of both chat and text completions."""

    model: Label = "default"
    lora_path: Label | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    seed: Seed | None = None
    best_of: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: TopCount | None = None
    logprob_token_ids: Annotated[
        list[StrictInt], Field(max_length=limits.MAX_LOGPROB_IDS, fail_fast=True)
    ] = []
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1: to what fits.
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    rid: Label | None = None
    priority: Priority = 0
    extra_key: Label = ""
    cache_salt: Label = ""
    session_params: SessionParams | None = None
    return_hidden_states: bool = False
    return_routed_experts: bool = False
    data_parallel_rank: Rank = None
    routed_dp_rank: Rank = None
    bootstrap_host: Hosts = [None]
    bootstrap_port: Ports = [None]
    bootstrap_room: Rooms = [None]

    @property
    def output_limit(self) -> FieldValue:
        """The limit on the output's tokens, with the field that gave it."""
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return FieldValue(field, getattr(self, field))

    def truncated(self, prompt: list[int], max_length: int, bos_id: int | None = None) -> list[int]:
        """The prompt, cut as `truncate_prompt_tokens` says. A first `bos_id` stays."""
        length = self.truncate_prompt_tokens
        if length == -1:
            length = max(max_length - (self.output_limit.value or 1), 1)
        if length is None or len(prompt) <= length:
            return prompt
        if self.truncation_side == "right" or not length:
            return prompt[:length]
        num_first = int(prompt[0] == bos_id and length > 1)
        return prompt[:num_first] + prompt[num_first - length :]

    def job_spec(
        self, model: SelectedModel, prompt: FieldValue, turn: SessionTurn | None, **more: Any
    ) -> JobSpec:
        """The spec for one prompt. `more` holds the fields that only one route sets."""
        return JobSpec(
            model=model,
            prompt=prompt,
            sampling=self,
            max_tokens=self.output_limit,
            min_tokens=FieldValue("min_tokens", self.min_tokens),
            seed=self.seed,
            salt=(self.extra_key, self.cache_salt),
            priority=self.priority,
            session_turn=turn,
            hidden="last" if self.return_hidden_states else "none",
            returns_routed_experts=self.return_routed_experts,
            **more,
        )

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", "it must equal n: ask for n samples with logprobs, and choose")
        return self


class Envelope:
    """The keys around a reply's choices. Each method's `kind` is the reply's `object`."""

    def __init__(self, request: OpenAIRequest, model: str, reply_id: str) -> None:
        self.id = reply_id
        self.created_at = time.time()
        self.returns_token_ids = request.return_token_ids
        self._is_streamed = request.stream
        self._options = request.stream_options
        self._head = {
            "id": self.id,
            "created": int(self.created_at),
            "model": request.model if "model" in request.model_fields_set else model,
        }

    def full_reply(self, kind: str, generation: Generation, choices: list[Any]) -> dict[str, Any]:
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": usage(generation),
            "timings": generation.timings(),
            "metadata": _metadata(generation),
        }

    def chunk(self, kind: str, generation: Generation, choice: Any) -> dict[str, Any]:
        usage_so_far = usage(generation) if self._options.continuous_usage_stats else None
        chunk = {**self._head, "object": kind, "choices": [choice], "usage": usage_so_far}
        if choice["finish_reason"]:
            chunk["metadata"] = _metadata(generation)
        return chunk

    def trainer_fields(
        self, choice: Choice, token_range: slice, *, is_first: bool, is_last: bool
    ) -> dict[str, Any]:
        """What a choice carries for trainers: ids, weight versions, experts and hidden states."""
        fields: dict[str, Any] = {}
        if is_last:
            fields |= choice.weight_version_fields() | choice.routed_experts_fields()
            if choice.hidden:
                fields["hidden_states"] = choice.hidden_states()[-1].tolist()
        if self.returns_token_ids:
            fields["token_ids"] = choice.tokens[token_range]
            if is_first:
                fields["prompt_token_ids"] = choice.request.prompt
        elif not self._is_streamed:  # vLLM's clients read them in any case.
            fields |= {"token_ids": None, "prompt_token_ids": None}
        return fields

    def usage_chunks(self, kind: str, generation: Generation) -> Iterable[object]:
        """The chunk that ends a stream with its usage, if the request asked for one."""
        if self._options.include_usage:
            yield {
                **self._head,
                "object": kind,
                "choices": [],
                "usage": usage(generation),
                "timings": generation.timings(),
            }


def usage(generation: Generation) -> dict[str, Any]:
    """A generation's token counts, in OpenAI's shape."""
    prompt_tokens = generation.prompt_tokens
    completion_tokens = generation.completion_tokens
    reasoning_tokens = sum(choice.num_reasoning_tokens for choice in generation.choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "reasoning_tokens": reasoning_tokens,
    }


def _metadata(generation: Generation) -> dict[str, Any]:
    """The weight version of the choice that has the newest token."""
    return max(generation.choices, key=attrgetter("last_token_at")).weight_version_fields()
