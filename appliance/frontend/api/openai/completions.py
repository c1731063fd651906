"""/v1/completions"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.common import Envelope, OpenAIRequest
from appliance.frontend.context import Frontend, FrontendContext
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.fields import AnyPrompts, TopCount
from appliance.frontend.inputs.job import FieldValue, Job, truncation_headers
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions, TextStream
from appliance.frontend.outputs.renderer import Renderer, StreamCursor
from appliance.frontend.outputs.response import GenerationResponse
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_KIND = "text_completion"


class CompletionRequest(OpenAIRequest):
    prompt: AnyPrompts
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: TopCount | None = None


class _Echo(NamedTuple):
    text: str
    offsets: list[int]


@router.post("/v1/completions", openapi_extra=needs(Scope.INFERENCE))
async def completions(body: CompletionRequest, request: Request, frontend: Frontend) -> Response:
    model = frontend.models.choose(caller_of(request), body.model, body.lora_path)
    turn = await frontend.sessions.next_turn(caller_of(request).tenant, body.session_params)
    jobs, echoes = await frontend.preprocessing.run(
        request,
        len(await request.body()),
        lambda: _jobs(body, model, turn, frontend),
        body.is_slow or bool(body.suffix),
    )
    config, vocabulary = frontend.config.requests, frontend.jobs.encoder("prompt").vocabulary
    exchange = exchange_of(request.scope)
    exchange.reply_headers |= truncation_headers(jobs)
    envelope = Envelope(body, model.name, f"cmpl-{exchange.id}")
    renderer = _Renderer(envelope, vocabulary, echoes)
    interval = config.stream_interval if body.stream else None
    jobs = frontend.job_router.place(jobs, body, exchange)
    call = ApiCall(caller_of(request), exchange, jobs, interval, envelope.id)
    return GenerationResponse(frontend.service, call, renderer)


def _jobs(
    body: CompletionRequest,
    model: SelectedModel,
    turn: SessionTurn | None,
    frontend: FrontendContext,
) -> tuple[list[Job], list[_Echo]]:
    vocabulary = frontend.jobs.encoder("prompt").vocabulary
    given, prompts = frontend.jobs.prompts(
        "prompt", _filled(body, frontend), body.add_special_tokens
    )
    logprob_options = (
        None if body.logprobs is None else LogprobOptions(body.logprobs, 0 if body.echo else None)
    )
    asks = [
        body.ask(
            model,
            FieldValue("prompt", prompt),
            turn,
            default_tokens=16,
            logprob_options=logprob_options,
            echo=body.echo,
        )
        for prompt in prompts
    ]
    jobs = frontend.jobs.build(asks, frontend.service.info.max_request_tokens)
    if not body.echo:
        return jobs, []
    echoes = []
    for source, prompt, job in zip(given, prompts, jobs, strict=True):
        kept = job.request.prompt
        text = source if isinstance(source, str) and len(kept) == len(prompt) else None
        echoes.append(_echo(text, kept, vocabulary, body.skip_special_tokens))
    return jobs, echoes


def _filled(body: CompletionRequest, frontend: FrontendContext) -> Any:
    """The prompts, with the suffix set into each."""
    if not body.suffix:
        return body.prompt
    if not (frontend.config.text and (filling := frontend.config.text.fim_tokens)):
        raise invalid("suffix", "the model has no tokens for it: start with --completion-template")
    texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    if body.echo or set(map(type, texts)) != {str}:
        raise invalid("suffix", "it needs prompts that are text, and no echo")
    if len(body.suffix) * len(texts) > limits.MAX_REPEATED_TEXT:
        raise invalid("suffix", "it would be repeated too often: send fewer prompts at once")
    before, between, after = filling
    return [f"{before}{text}{between}{body.suffix}{after}" for text in texts]


def _echo(text: str | None, ids: list[int], vocabulary: Vocabulary, skip_special: bool) -> _Echo:
    stream = TextStream(vocabulary, TextOptions(skip_special=skip_special and text is None))
    for token in ids:
        stream.push(token)
    stream.close()
    if text is None:
        return _Echo(stream.text, stream.offsets)
    added = max(stream.text.rfind(text), 0)  # A BOS or a space that the tokenizer put in front.
    return _Echo(text, [min(max(offset - added, 0), len(text)) for offset in stream.offsets])


class _Renderer(Renderer):
    def __init__(self, envelope: Envelope, vocabulary: Vocabulary, echoes: list[_Echo]) -> None:
        self._envelope = envelope
        self._vocabulary = vocabulary
        self._echoes = echoes
        self._cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)

    def whole(self, generation: Generation) -> object:
        return self._envelope.whole(_KIND, generation, [*map(self._news, generation.choices)])

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        news = self._news(choice)
        if news["text"] or news["logprobs"] or news.get("token_ids") or choice.finish_reason:
            yield self._envelope.chunk(_KIND, generation, news)

    def closing(self, generation: Generation) -> Iterable[object]:
        return self._envelope.closing(_KIND, generation)

    def _news(self, choice: Choice) -> dict[str, Any]:
        first, text, new = self._cursors[choice.index].advance(choice)
        echo = self._echoes[choice.index // choice.request.n] if self._echoes else None
        logprobs = None
        if choice.request.logprob_options:
            tokens = choice.tokens[new]
            scores: list[TokenLogprobs | None] = [*choice.logprobs[new]]
            offsets = [offset + (len(echo.text) if echo else 0) for offset in choice.offsets[new]]
            if echo and first:
                scores = [None, *choice.first_sample.prompt_logprobs, *scores]
                known = len(scores) - len(tokens)  # Fewer than the prompt has, if it was aborted.
                tokens = choice.request.prompt[:known] + tokens
                offsets = echo.offsets[:known] + offsets
            logprobs = {
                "tokens": [*map(self._vocabulary.label, tokens)],
                "token_logprobs": [score.logprob if score else None for score in scores],
                "top_logprobs": [self._top(score) if score else None for score in scores],
                "text_offset": offsets,
            }
        return {
            "index": choice.index,
            "text": echo.text + text if echo and first else text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "matched_stop": choice.matched_stop,
            **self._envelope.extras(choice, new, first, bool(choice.finish_reason)),
        }

    def _top(self, score: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            top.setdefault(self._vocabulary.label(token), logprob)  # Two tokens may read alike.
        return top
