"""Builds, sends and times one request.

No JSON of the response is parsed, so that the client is not the bottleneck.
"""

import json
import random
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `appliance --help` imports this module.
    import aiohttp

_COMPLETION_TOKENS = re.compile(rb'"completion_tokens": ?(\d+)\D')
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?(\d+)\D')
_OUTPUT_IDS = re.compile(rb'"output_ids": ?(\[[^\]]*\])')
_TEXT_EVENT = re.compile(rb'"(?:content|text)": ?"[^"]')
# Each is one token in common vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night "
    "point home water room mother area money story fact month lot right study book eye job word"
)


class BenchError(Exception):
    """A failure of a benchmark, with the HTTP status if the server answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Api(StrEnum):
    """The route that a benchmark loads."""

    GENERATE = "generate"
    COMPLETIONS = "completions"
    CHAT = "chat"


@dataclass(frozen=True)
class Decoding:
    """How a request's tokens are sampled, and how they come back."""

    params: Mapping[str, float]
    has_logprobs: bool = False
    is_streamed: bool = True


GREEDY = Decoding({"temperature": 0})


@dataclass(kw_only=True)
class Target:
    """The server under test, and the form of the requests that it is sent."""

    url: str
    headers: dict[str, str]
    api: Api
    model: str | None = None
    max_token_id: int

    @property
    def route(self) -> str:
        routes = {Api.CHAT: "/v1/chat/completions", Api.COMPLETIONS: "/v1/completions"}
        return self.url + routes.get(self.api, "/generate")

    def random_prompt(self, length: int) -> list[Any]:
        """`length` random token ids; or for chat, words of one token each."""
        if self.api is Api.CHAT:
            return random.choices(_WORDS.split(), k=length)
        return random.choices(range(self.max_token_id // 32, self.max_token_id), k=length)

    def body(
        self,
        prompt: list[Any],
        new_tokens: int,
        adapter: str | None = None,
        schema: object = None,
        decoding: Decoding = GREEDY,
    ) -> bytes:
        """The JSON of a request for exactly `new_tokens` tokens."""
        params: dict[str, Any] = {**decoding.params, "ignore_eos": True}
        body: dict[str, Any]
        if self.api is Api.GENERATE:
            if schema:
                params["json_schema"] = json.dumps(schema)
            body = {"input_ids": prompt, "sampling_params": params | {"max_new_tokens": new_tokens}}
            if decoding.has_logprobs:
                body["return_logprob"] = True
        else:
            if schema:
                named = {"name": "reply", "schema": schema}
                params["response_format"] = {"type": "json_schema", "json_schema": named}
            body = {"model": self.model, "max_tokens": new_tokens, **params}
            if decoding.is_streamed:
                body["stream_options"] = {"include_usage": True}
            if decoding.has_logprobs:
                body["logprobs"] = True if self.api is Api.CHAT else 0
            if self.api is Api.CHAT:
                body["messages"] = [{"role": "user", "content": " ".join(prompt)}]
            else:
                body["prompt"] = prompt
        body["stream"] = decoding.is_streamed
        if adapter:
            body["lora_path"] = adapter
        return json.dumps(body).encode()


@dataclass(frozen=True)
class Timing:
    """The latencies of one request, in seconds."""

    first_token: float
    # One for each later token. Those that arrive together share the wait for them.
    inter_token: list[float]
    longest_wait: float
    cached_tokens: int  # Of the prompt, or 0 if the server does not say.


def output_ids(events: list[bytes], num_tokens: int) -> list[int]:
    """The tokens in a stream from /generate, whose events each have the new ones, or all so far."""
    lists = [json.loads(found) for each in events for found in _OUTPUT_IDS.findall(each)]
    ids: list[int] = max(lists, key=len, default=[])
    if len(ids) < num_tokens:
        ids = [token for each in lists for token in each]
    if len(ids) < num_tokens:
        raise BenchError("a workload with several turns needs the output_ids of --api generate")
    return ids[-num_tokens:]


async def timed_request(
    http: "aiohttp.ClientSession",
    target: Target,
    body: bytes,
    new_tokens: int,
    kept_events: list[bytes] | None = None,
) -> Timing:
    """Sends a request, and times its tokens. It must give exactly `new_tokens` of them.

    Its events are added to any `kept_events`.
    """
    started_at = last_token_at = perf_counter()
    first_token = None
    inter_token: list[float] = []
    longest_wait = 0.0
    num_seen = 0
    num_reported = 0
    last_counted = b""
    headers = {"Content-Type": "application/json"}
    async with http.post(target.route, data=body, headers=headers) as reply:
        if not reply.ok:
            text = (await reply.text())[:300]
            raise BenchError(f"{target.route} answered {reply.status}: {text}", reply.status)
        async for events in _whole_events(reply):
            if counts := _COMPLETION_TOKENS.findall(events):
                num_reported = int(counts[-1])
                last_counted = events
            if kept_events is not None:
                kept_events.append(events)
            if target.api is Api.GENERATE:
                num_new = num_reported - num_seen
            else:  # OpenAI's events carry no count, so each one with text stands for a token.
                num_new = len(_TEXT_EVENT.findall(events))
            if not num_new:
                continue
            now = perf_counter()
            if first_token is None:
                first_token = now - started_at
            else:
                inter_token += [(now - last_token_at) / num_new] * num_new
                longest_wait = max(longest_wait, now - last_token_at)
            last_token_at = now
            num_seen += num_new
    if num_reported != new_tokens:
        raise BenchError(f"asked for {new_tokens} tokens but got {num_reported}")
    if first_token is None:  # No token had any text.
        first_token = perf_counter() - started_at
    cached = _CACHED_TOKENS.findall(last_counted)
    return Timing(first_token, inter_token, longest_wait, int(cached[-1]) if cached else 0)


async def _whole_events(reply: "aiohttp.ClientResponse") -> AsyncIterator[bytes]:
    """A stream's events, as many at a time as have come. Any other reply is one event."""
    if reply.content_type == "application/json":
        yield await reply.read()
        return
    pending = b""
    async for data in reply.content.iter_any():
        events, _, pending = (pending + data).rpartition(b"\n\n")
        yield events
