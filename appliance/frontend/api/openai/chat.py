"""/v1/chat/completions"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.common import Envelope
from appliance.frontend.api.openai.truncation import recent_prompt, reply_room
from appliance.frontend.context import Frontend, FrontendContext
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import Job
from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.parsers.parts import ParsedMessage, Part, merged
from appliance.frontend.outputs.renderer import Renderer, StreamCursor
from appliance.frontend.outputs.response import GenerationResponse
from appliance.protocol.output import FinishReason
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_CHUNK = "chat.completion.chunk"


@router.post("/v1/chat/completions", openapi_extra=needs(Scope.INFERENCE))
async def chat_completions(body: ChatRequest, request: Request, frontend: Frontend) -> Response:
    call = await prepare_chat(body, request, frontend, f"chatcmpl-{exchange_of(request.scope).id}")
    envelope = Envelope(body, call.jobs[0].model, call.name)
    return GenerationResponse(frontend.service, call, _Renderer(body, envelope, frontend))


async def prepare_chat(
    body: ChatRequest,
    request: Request,
    frontend: FrontendContext,
    name: str,
    has_history: bool = False,
) -> ApiCall:
    """With `has_history`, the conversation is longer than the request's body."""
    caller = caller_of(request)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    turn = await frontend.sessions.next_turn(caller.tenant, body.session_params)
    media = await frontend.media.load(caller.tenant, body.media_inputs)
    jobs, dropped = await frontend.preprocessing.run(
        request,
        len(await request.body()),
        lambda: _jobs(body, model, turn, media, frontend),
        is_slow=body.is_slow or bool(body.tools) or has_history or bool(media),
    )
    interval = frontend.config.requests.stream_interval if body.stream else None
    exchange = exchange_of(request.scope)
    if dropped:
        exchange.reply_headers["x-truncated-messages"] = str(dropped)
    jobs = frontend.job_router.place(jobs, body, exchange)
    return ApiCall(caller, exchange, jobs, interval, body.rid or name)


async def prompt_tokens(
    body: ChatRequest, frontend: FrontendContext, request: Request
) -> list[int]:
    """Even if they would not fit the context."""
    media = await frontend.media.load(caller_of(request).tenant, body.media_inputs)

    def work() -> list[int]:
        return frontend.jobs.fill(body.to_prompt(frontend.jobs, must_fit=False), media).tokens

    return await frontend.preprocessing.run(request, 0, work, is_slow=True)


def _jobs(
    body: ChatRequest,
    model: SelectedModel,
    turn: SessionTurn | None,
    media: list[ProcessedMedia],
    frontend: FrontendContext,
) -> tuple[list[Job], int]:
    """The request's job, and how many messages were dropped to make it fit."""
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs: true`")
    toolset, max_length = body.toolset(), frontend.service.info.max_request_tokens
    truncates = frontend.config.requests.auto_truncate
    if (truncates or body.truncation == "auto") and body.input_ids is None:
        budget = max_length - reply_room(body.output_limit.value, max_length, truncates)
        budget -= len(turn.history) if turn else 0
        prompt, media, dropped = recent_prompt(body, media, budget, frontend.jobs)
    else:
        prompt, dropped = body.to_prompt(frontend.jobs), 0
    is_separate = body.separate_reasoning or not body.shows_reasoning
    parser_config = frontend.jobs.prompter("messages").parser_config(
        prompt.value, body.begun, toolset, is_separate, body.is_closed
    )
    logprob_options = LogprobOptions(body.top_logprobs) if body.logprobs else None
    ask = body.ask(
        model,
        prompt,
        turn,
        logprob_options=logprob_options,
        parser_config=parser_config,
        media=media,
        may_truncate=False,
    )
    return frontend.jobs.build([ask], max_length), dropped


@dataclass(slots=True)
class _Sent:
    cursor: StreamCursor = field(default_factory=StreamCursor)
    parts: int = 0
    calls: int = 0


class _Renderer(Renderer):
    def __init__(self, body: ChatRequest, envelope: Envelope, frontend: FrontendContext) -> None:
        self._envelope = envelope
        self._vocabulary = frontend.jobs.encoder("messages").vocabulary
        self._shows_reasoning = body.shows_reasoning
        self._streams_reasoning = body.stream_reasoning
        self._is_numbered = (
            frontend.jobs.prompter("messages").formats.tool_format.syntaxes[0].is_numbered
        )
        self._earlier_calls = sum(len(message.tool_calls) for message in body.messages)
        self._sent: defaultdict[int, _Sent] = defaultdict(_Sent)

    def whole(self, generation: Generation) -> object:
        choices = [
            {
                "index": choice.index,
                "message": self._message(choice),
                "logprobs": self._logprobs(choice, slice(None)),
                **_ending(choice),
                **self._envelope.extras(choice, slice(None), True, True),
            }
            for choice in generation.choices
        ]
        return self._envelope.whole("chat.completion", generation, choices)

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        def chunk(delta: dict[str, Any], news: slice = slice(0), last: bool = False) -> object:
            entry = {
                "index": choice.index,
                "delta": delta,
                "logprobs": self._logprobs(choice, news) if news.stop else None,
                **(_ending(choice) if last else {"finish_reason": None, "matched_stop": None}),
                **self._envelope.extras(choice, news, "role" in delta, last),
            }
            return self._envelope.chunk(_CHUNK, generation, entry)

        sent = self._sent[choice.index]
        first, text, tokens = sent.cursor.advance(choice)
        if first:
            yield chunk({"role": "assistant", "content": ""})
        deltas = (
            [*self._deltas(choice, sent)] if choice.parser else [{"content": text}] * bool(text)
        )
        if choice.logprobs[tokens] or (self._envelope.with_ids and choice.tokens[tokens]):
            deltas = deltas or [{"content": ""}]
        for index, delta in enumerate(deltas):
            yield chunk(delta, slice(0) if index else tokens)
        if choice.finish_reason:
            yield chunk({}, last=True)

    def closing(self, generation: Generation) -> Iterable[object]:
        return self._envelope.closing(_CHUNK, generation)

    def _message(self, choice: Choice) -> dict[str, Any]:
        message = (
            ParsedMessage.of(choice.parts) if choice.parser else ParsedMessage(text=choice.text)
        )
        calls = [self._call(index, *call) for index, call in enumerate(message.calls)]
        return {
            "role": "assistant",
            "content": message.text or (None if calls else ""),
            "reasoning_content": (self._shows_reasoning and message.reasoning) or None,
            "tool_calls": calls or None,
        }

    def _deltas(self, choice: Choice, sent: _Sent) -> Iterator[dict[str, Any]]:
        parts: list[Part] = choice.parts[sent.parts :]
        if not (self._streams_reasoning or choice.finish_reason):
            while parts and parts[-1].kind == "reasoning":
                parts.pop()
        sent.parts += len(parts)
        for kind, text in merged(parts):
            if kind == "call":
                yield {"tool_calls": [self._call(sent.calls, text, "")]}
                sent.calls += 1
            elif kind == "arguments":
                yield {"tool_calls": [{"index": sent.calls - 1, "function": {"arguments": text}}]}
            elif kind == "text":
                yield {"content": text}
            elif self._shows_reasoning:
                yield {"reasoning_content": text}

    def _call(self, index: int, name: str, arguments: str) -> dict[str, Any]:
        numbered = f"functions.{name}:{self._earlier_calls + index}"
        return {
            "index": index,
            "id": numbered if self._is_numbered else f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _logprobs(self, choice: Choice, tokens: slice) -> object:
        if not choice.request.logprob_options:
            return None
        content = [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs))}
            for token, score in zip(choice.tokens[tokens], choice.logprobs[tokens], strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.bytes_of(token))
        return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": data}


def _ending(choice: Choice) -> dict[str, Any]:
    if choice.finish_reason is FinishReason.STOP and choice.parser and choice.parser.called_tools:
        return {"finish_reason": "tool_calls", "matched_stop": None}
    return {"finish_reason": choice.finish_reason, "matched_stop": choice.matched_stop}
