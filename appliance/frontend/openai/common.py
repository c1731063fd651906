"""What chat and text completions share."""

import time
from collections.abc import Iterable
from typing import Any, Self

from pydantic import model_validator

from appliance.config.front import RequestConfig
from appliance.frontend.fields import Body, Label, Priority, SamplingFields, Seed, TokenCount
from appliance.frontend.generation import Generation
from appliance.frontend.jobs import Named
from appliance.frontend.served import Served
from appliance.web.errors import invalid

LACKING = (
    "regex ebnf json_schema structural_tag stop_regex session_params "
    "return_hidden_states return_token_ids return_routed_experts custom_logit_processor "
    "bootstrap_host bootstrap_port bootstrap_room"
)
PLAIN_TEXT = ({"type": "text"},)


class StreamOptions(Body):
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
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    rid: Label | None = None
    priority: Priority = 0
    extra_key: Label = ""
    cache_salt: Label = ""

    @property
    def length(self) -> Named:
        if self.max_completion_tokens is None:
            return Named("max_tokens", self.max_tokens)
        return Named("max_completion_tokens", self.max_completion_tokens)

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", "it must equal n: ask for n samples with logprobs, and choose")
        return self


class Envelope:
    """The keys around a reply's choices."""

    def __init__(
        self, request: OpenAIRequest, config: RequestConfig, model: Served, default_id: str
    ) -> None:
        self._options = request.stream_options
        self._version = config.weight_version
        self.id = request.rid or default_id
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": request.model if "model" in request.model_fields_set else model.name,
        }

    def whole(self, kind: str, generation: Generation, choices: list[Any]) -> dict[str, Any]:
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": _usage(generation),
            "timings": generation.timings(),
            "metadata": {"weight_version": self._version},
        }

    def chunk(self, kind: str, generation: Generation, choice: Any) -> dict[str, Any]:
        usage = _usage(generation) if self._options.continuous_usage_stats else None
        return {**self._head, "object": kind, "choices": [choice], "usage": usage}

    def closing(self, kind: str, generation: Generation) -> Iterable[object]:
        if self._options.include_usage:
            yield {
                **self._head,
                "object": kind,
                "choices": [],
                "usage": _usage(generation),
                "timings": generation.timings(),
            }


def _usage(generation: Generation) -> dict[str, Any]:
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
