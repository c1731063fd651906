"""One streamed request, timed. It parses no JSON, so that the client is not the limit."""

import json
import random
import re
from dataclasses import dataclass
from enum import StrEnum
from time import perf_counter
from typing import Any

import aiohttp

_COUNT = re.compile(rb'"completion_tokens": ?(\d+)\D')
_TEXT_EVENT = re.compile(rb'"(?:content|text)": ?"[^"]')
# Each is one token in common vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night "
    "point home water room mother area money story fact month lot right study book eye job word"
)


class BenchError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Api(StrEnum):
    GENERATE = "generate"
    COMPLETIONS = "completions"
    CHAT = "chat"


@dataclass(kw_only=True)
class Target:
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
        if self.api is Api.CHAT:
            return random.choices(_WORDS.split(), k=length)
        return random.choices(range(self.max_token_id // 32, self.max_token_id), k=length)

    def body(
        self, prompt: list[Any], new_tokens: int, adapter: str | None = None, schema: object = None
    ) -> bytes:
        greedy: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
        body: dict[str, Any]
        if schema and self.api is Api.GENERATE:
            greedy["json_schema"] = json.dumps(schema)
        elif schema:
            named = {"name": "reply", "schema": schema}
            greedy["response_format"] = {"type": "json_schema", "json_schema": named}
        if self.api is Api.GENERATE:
            body = {"input_ids": prompt, "sampling_params": greedy | {"max_new_tokens": new_tokens}}
        else:
            body = {"model": self.model, "max_tokens": new_tokens, **greedy}
            body["stream_options"] = {"include_usage": True}
            if self.api is Api.CHAT:
                body["messages"] = [{"role": "user", "content": " ".join(prompt)}]
            else:
                body["prompt"] = prompt
        return json.dumps(
            body | {"stream": True} | ({"lora_path": adapter} if adapter else {})
        ).encode()


@dataclass(frozen=True)
class Timing:
    first_token: float
    gaps: list[float]  # One for each later token; those that arrive together share a wait.
    longest_wait: float


async def timed_request(
    http: aiohttp.ClientSession, target: Target, body: bytes, new_tokens: int
) -> Timing:
    start = last = perf_counter()
    first, longest, seen, reported, pending = None, 0.0, 0, 0, b""
    gaps: list[float] = []
    headers = {"Content-Type": "application/json"}
    async with http.post(target.route, data=body, headers=headers) as reply:
        if not reply.ok:
            text = (await reply.text())[:300]
            raise BenchError(f"{target.route} answered {reply.status}: {text}", reply.status)
        async for data in reply.content.iter_any():
            events, _, pending = (pending + data).rpartition(b"\n\n")
            if counts := _COUNT.findall(events):
                reported = int(counts[-1])
            # OpenAI's events carry no count, so there each one with text stands for a token.
            is_native = target.api is Api.GENERATE
            new = reported - seen if is_native else len(_TEXT_EVENT.findall(events))
            if not new:
                continue
            now = perf_counter()
            if first is None:
                first = now - start
            else:
                gaps += [(now - last) / new] * new
                longest = max(longest, now - last)
            last, seen = now, seen + new
    if reported != new_tokens:
        raise BenchError(f"asked for {new_tokens} tokens but got {reported}")
    return Timing(perf_counter() - start if first is None else first, gaps, longest)
