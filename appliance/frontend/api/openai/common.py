"""What chat and text completions share."""

import time
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Self

from pydantic import model_validator

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, Priority, SamplingFields, Seed, TokenCount
from appliance.frontend.inputs.job import FieldValue, JobSpec
from appliance.frontend.inputs.replica_routing import Hosts, Ports, Rank, Rooms
from appliance.frontend.inputs.sessions import SessionParams, SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.web.errors import invalid


class StreamOptions(Body):
    hints = frozenset(["include_obfuscation"])

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SamplingFields):
    model: Label = "default"
    lora_path: Label | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    seed: Seed | None = None
    best_of: int | None = None
    return_token_ids: bool = False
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
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return FieldValue(field, getattr(self, field))

    def ask(
        self, model: SelectedModel, prompt: FieldValue, turn: SessionTurn | None, **more: Any
    ) -> JobSpec:
        return JobSpec(
            model=model,
            prompt=prompt,
            fields=self,
            max_tokens=self.output_limit,
            min_tokens=FieldValue("min_tokens", self.min_tokens),
            seed=self.seed,
            salt=(self.extra_key, self.cache_salt),
            priority=self.priority,
            turn=turn,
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
    """The keys around a reply's choices."""

    def __init__(self, request: OpenAIRequest, model: str, default_id: str) -> None:
        self._options = request.stream_options
        self.with_ids = request.return_token_ids
        self.id = request.rid or default_id
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": request.model if "model" in request.model_fields_set else model,
        }

    def whole(self, kind: str, generation: Generation, choices: list[Any]) -> dict[str, Any]:
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": usage(generation),
            "timings": generation.timings(),
            "metadata": _metadata(generation),
        }

    def chunk(self, kind: str, generation: Generation, choice: Any) -> dict[str, Any]:
        so_far = usage(generation) if self._options.continuous_usage_stats else None
        chunk = {**self._head, "object": kind, "choices": [choice], "usage": so_far}
        return chunk | {"metadata": _metadata(generation)} if choice["finish_reason"] else chunk

    def extras(
        self, choice: Choice, tokens: slice, is_first: bool, is_last: bool
    ) -> dict[str, Any]:
        """What a choice carries for trainers."""
        extras = choice.weight_version_fields() | choice.routed_experts_fields() if is_last else {}
        if is_last and choice.hidden:
            extras["hidden_states"] = choice.hidden_states()[-1].tolist()
        if self.with_ids:
            extras["token_ids"] = choice.tokens[tokens]
        if self.with_ids and is_first:
            extras["prompt_token_ids"] = choice.request.prompt
        return extras

    def closing(self, kind: str, generation: Generation) -> Iterable[object]:
        if self._options.include_usage:
            yield {
                **self._head,
                "object": kind,
                "choices": [],
                "usage": usage(generation),
                "timings": generation.timings(),
            }


def usage(generation: Generation) -> dict[str, Any]:
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    reasoning = sum(choice.num_reasoning_tokens for choice in generation.choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "reasoning_tokens": reasoning,
    }


def _metadata(generation: Generation) -> dict[str, Any]:
    return max(generation.choices, key=attrgetter("last_token_at")).weight_version_fields()
