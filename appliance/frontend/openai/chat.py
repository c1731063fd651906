"""/v1/chat/completions"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from appliance.access.keys import Scope
from appliance.frontend import limits
from appliance.frontend.context import Front, FrontContext
from appliance.frontend.fields import Body, IdPrompts, Label, TopCount, lacking
from appliance.frontend.generation import Call, Choice, Generation
from appliance.frontend.jobs import Ask, Job, Named
from appliance.frontend.openai.common import LACKING, PLAIN_TEXT, Envelope, OpenAIRequest
from appliance.frontend.replies import Cursor, GenerationResponse
from appliance.frontend.served import Served
from appliance.frontend.text.vocabulary import Vocabulary
from appliance.protocol.request import Scoring
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_CHUNK = "chat.completion.chunk"


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (
            isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
        ):
            raise ValueError('this model takes only parts like {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


class Message(Body):
    unsupported = lacking("tool_calls function_call audio")

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""
    name: Label | None = None
    tool_call_id: Label | None = None
    reasoning_content: str | None = None


class ChatRequest(OpenAIRequest):
    unsupported = lacking(
        f"{LACKING} tools functions chat_template reasoning reasoning_effort audio "
        "web_search_options store",
        response_format=PLAIN_TEXT,
        tool_choice=("none", "auto"),
        function_call=("none", "auto"),
        modalities=(["text"],),
    )

    messages: Annotated[
        list[Message],
        Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(
            lambda given: (
                [{"role": "user", "content": given}] if given and isinstance(given, str) else given
            ),
            json_schema_input_type=str | list[Message],
        ),
    ] = []
    input_ids: IdPrompts = None  # In place of the messages.
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False


@router.post("/v1/chat/completions", openapi_extra=needs(Scope.INFERENCE))
async def chat_completions(body: ChatRequest, request: Request, front: Front) -> Response:
    model = front.models.choose(caller_of(request), body.model, body.lora_path)
    jobs = await front.jobs.off_loop(len(await request.body()), lambda: _jobs(body, model, front))
    config = front.config.requests
    exchange = exchange_of(request.scope)
    envelope = Envelope(body, model, f"chatcmpl-{exchange.id}")
    renderer = _Renderer(envelope, front.jobs.encoder("messages").vocabulary)
    interval = config.stream_interval if body.stream else None
    call = Call(caller_of(request), exchange, jobs, interval, envelope.id)
    return GenerationResponse(front.service, call, renderer)


def _jobs(body: ChatRequest, model: Served, front: FrontContext) -> list[Job]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs: true`")
    ask = Ask(
        model=model,
        prompt=_prompt(body, front),
        fields=body,
        max_tokens=body.length,
        min_tokens=Named("min_tokens", body.min_tokens),
        seed=body.seed,
        scoring=Scoring(body.top_logprobs) if body.logprobs else None,
        salt=(body.extra_key, body.cache_salt),
        priority=body.priority,
    )
    return front.jobs.build([ask], front.service.info.max_request_tokens)


def _prompt(body: ChatRequest, front: FrontContext) -> Named:
    if body.input_ids is not None:
        if not isinstance(body.input_ids, list):
            raise invalid("input_ids", "give a list of token ids")
        return Named("input_ids", body.input_ids)
    if not body.messages:
        raise invalid("messages", "Field required")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise invalid("continue_final_message", "the last message must be the assistant's")
    front.jobs.check_length("messages", sum(len(message.content) for message in body.messages))
    prompt = front.jobs.encoder("messages").encode_chat(
        [message.model_dump(exclude_none=True) for message in body.messages],
        body.chat_template_kwargs,
        body.continue_final_message,
    )
    return Named("messages", prompt)


class _Renderer:
    def __init__(self, envelope: Envelope, vocabulary: Vocabulary) -> None:
        self._envelope = envelope
        self._vocabulary = vocabulary
        self._cursors: defaultdict[int, Cursor] = defaultdict(Cursor)

    def whole(self, generation: Generation) -> object:
        choices = [
            {
                "index": choice.index,
                "message": {"role": "assistant", "content": choice.text},
                "logprobs": self._logprobs(choice, slice(None)),
                "finish_reason": choice.finish,
                "matched_stop": choice.matched,
                **self._envelope.extras(choice, slice(None), True, True),
            }
            for choice in generation.choices
        ]
        return self._envelope.whole("chat.completion", generation, choices)

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        def chunk(delta: dict[str, str], news: slice = slice(0), last: bool = False) -> object:
            entry = {
                "index": choice.index,
                "delta": delta,
                "logprobs": self._logprobs(choice, news) if news.stop else None,
                "finish_reason": choice.finish if last else None,
                "matched_stop": choice.matched if last else None,
                **self._envelope.extras(choice, news, "role" in delta, last),
            }
            return self._envelope.chunk(_CHUNK, generation, entry)

        first, text, tokens = self._cursors[choice.index].advance(choice)
        if first:
            yield chunk({"role": "assistant", "content": ""})
        if text or choice.scores[tokens] or (self._envelope.with_ids and choice.tokens[tokens]):
            yield chunk({"content": text}, tokens)
        if choice.finish:
            yield chunk({}, last=True)

    def closing(self, generation: Generation) -> Iterable[object]:
        return self._envelope.closing(_CHUNK, generation)

    def _logprobs(self, choice: Choice, tokens: slice) -> object:
        if not choice.request.scoring:
            return None
        content = [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs))}
            for token, score in zip(choice.tokens[tokens], choice.scores[tokens], strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.bytes_of(token))
        return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": data}
