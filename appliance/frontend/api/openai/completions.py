"""/v1/completions, with its reply."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.common import Envelope, OpenAIRequest
from appliance.frontend.api.openai.logprobs import Logprobs
from appliance.frontend.context import FrontendContext, NamedFrontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.fields import AnyPrompts, TopCount
from appliance.frontend.inputs.job import FieldValue, Job, truncation_headers
from appliance.frontend.inputs.prompts import as_batch
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions, TextStream
from appliance.frontend.outputs.renderer import Delta, Renderer, StreamCursor
from appliance.frontend.outputs.response import GenerationResponse
from appliance.protocol.output import TokenLogprobs
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_KIND = "text_completion"
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest):
    """The body of /v1/completions."""

    prompt: AnyPrompts
    suffix: str = ""
    add_special_tokens: bool = True
    logprobs: TopCount | None = None


class _Echo(NamedTuple):
    """A prompt's text, and where in it each token begins."""

    text: str
    offsets: list[int]


@router.post("/v1/completions", openapi_extra=needs(Scope.INFERENCE))
async def completions(
    body: CompletionRequest, request: Request, frontend: NamedFrontend
) -> Response:
    caller = caller_of(request)
    exchange = exchange_of(request.scope)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    turn = await frontend.sessions.next_turn(caller.tenant, body.session_params)
    logprobs = Logprobs(body, body.logprobs, frontend.prompts)
    jobs, echoes = await frontend.preprocessing.run(
        request,
        len(await request.body()),
        lambda: _build_jobs(body, model, turn, logprobs, frontend),
        is_slow=body.is_slow_to_prepare or bool(body.suffix),
    )
    exchange.reply_headers |= truncation_headers(jobs)
    envelope = Envelope(body, model.name, body.rid or f"cmpl-{exchange.id}")
    renderer = _CompletionRenderer(envelope, logprobs, echoes)
    call = ApiCall(
        caller=caller,
        exchange=exchange,
        jobs=frontend.job_router.route(jobs, body, exchange),
        stream_interval=frontend.config.requests.stream_interval if body.stream else None,
        name=envelope.id,
    )
    return GenerationResponse(frontend.service, call, renderer)


def _build_jobs(
    body: CompletionRequest,
    model: SelectedModel,
    turn: SessionTurn | None,
    logprobs: Logprobs,
    frontend: FrontendContext,
) -> tuple[list[Job], list[_Echo]]:
    """A job for each prompt; and with `echo`, each prompt's text."""
    vocabulary = frontend.prompts.encoder("prompt").vocabulary
    given = _fill_in_the_middle(body, frontend) if body.suffix else body.prompt
    must_fit = body.truncate_prompt_tokens is None
    prompts = frontend.prompts.tokenize("prompt", given, body.add_special_tokens, must_fit)
    sources = as_batch("prompt", given)
    bos_id = frontend.prompts.bos_id if isinstance(sources[0], str) else None
    max_length = frontend.service.info.max_request_tokens
    logprob_options = logprobs.options(echoes_prompt=body.echo)
    specs = [
        body.job_spec(
            model,
            FieldValue("prompt", body.truncated(prompt, max_length, bos_id)),
            turn,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            logprob_options=logprob_options,
            echo=body.echo,
        )
        for prompt in prompts
    ]
    jobs = frontend.jobs.build(specs, max_length)
    if not body.echo:
        return jobs, []
    echoes = []
    for source, prompt, job in zip(sources, prompts, jobs, strict=True):
        kept = job.request.prompt
        text = source if isinstance(source, str) and len(kept) == len(prompt) else None
        has_added_bos = body.add_special_tokens and kept[0] == prompt[0] == bos_id
        skips_special = body.skip_special_tokens and not isinstance(source, str)
        stream = TextStream(vocabulary, TextOptions(skip_special=skips_special))
        echoes.append(_echo(text, kept, stream, has_added_bos))
    return jobs, echoes


def _fill_in_the_middle(body: CompletionRequest, frontend: FrontendContext) -> list[str]:
    """The prompts, each with the suffix and the model's fill-in-the-middle tokens."""
    fim_tokens = frontend.config.text.fim_tokens if frontend.config.text else None
    if not fim_tokens:
        raise invalid("suffix", "the model has no tokens for it: start with --completion-template")
    texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    if body.echo or set(map(type, texts)) != {str}:
        raise invalid("suffix", "it needs prompts that are text, and no echo")
    if len(body.suffix) * len(texts) > limits.MAX_REPEATED_TEXT:
        raise invalid("suffix", "it would be repeated too often: send fewer prompts at once")
    before, between, after = fim_tokens
    return [f"{before}{text}{between}{body.suffix}{after}" for text in texts]


def _echo(text: str | None, ids: list[int], stream: TextStream, has_added_bos: bool) -> _Echo:
    """The echo of a prompt: the caller's own `text` if there is one, or else its ids decoded."""
    for index, token in enumerate(ids):
        stream.push(token, is_stop=has_added_bos and not index)  # A stop token has no text.
    stream.close()
    if text is None:
        return _Echo(stream.text, stream.offsets)
    added = max(stream.text.rfind(text), 0)  # A space that the tokenizer put first.
    return _Echo(text, [min(max(offset - added, 0), len(text)) for offset in stream.offsets])


class _CompletionRenderer(Renderer):
    """Renders choices as text. A full reply is one chunk that has everything."""

    def __init__(self, envelope: Envelope, logprobs: Logprobs, echoes: list[_Echo]) -> None:
        self._envelope = envelope
        self._logprobs = logprobs
        self._echoes = echoes
        self._cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)

    def full_reply(self, generation: Generation) -> object:
        entries = [*map(self._next_entry, generation.choices)]
        return self._envelope.full_reply(_KIND, generation, entries)

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        entry = self._next_entry(choice)
        if entry["text"] or entry["logprobs"] or entry.get("token_ids") or choice.finish_reason:
            yield self._envelope.chunk(_KIND, generation, entry)

    def last_events(self, generation: Generation) -> Iterable[object]:
        return self._envelope.usage_chunks(_KIND, generation)

    def _next_entry(self, choice: Choice) -> dict[str, Any]:
        """The entry of `choices` for what a choice has gained since the last call."""
        new = self._cursors[choice.index].advance(choice)
        echo = self._echoes[choice.index // choice.request.n] if self._echoes else None
        is_last = choice.finish_reason is not None
        return {
            "index": choice.index,
            "text": echo.text + new.text if echo and new.is_first else new.text,
            "logprobs": self._logprobs_of(choice, new, echo) if self._logprobs.is_wanted else None,
            **self._logprobs.prompt_fields(choice),
            "finish_reason": choice.finish_reason,
            "matched_stop": choice.matched_stop,
            **self._envelope.trainer_fields(
                choice, new.token_range, is_first=new.is_first, is_last=is_last
            ),
        }

    def _logprobs_of(self, choice: Choice, new: Delta, echo: _Echo | None) -> dict[str, Any]:
        tokens = choice.tokens[new.token_range]
        entries: list[TokenLogprobs | None] = [*choice.logprobs[new.token_range]]
        echo_length = len(echo.text) if echo else 0
        offsets = [echo_length + offset for offset in choice.offsets[new.token_range]]
        if echo and new.is_first:
            entries = [None, *choice.first_sample.prompt_logprobs, *entries]
            num_echoed = len(entries) - len(tokens)  # Fewer than the prompt has, after an abort.
            tokens = choice.request.prompt[:num_echoed] + tokens
            offsets = echo.offsets[:num_echoed] + offsets
        return self._logprobs.for_text(tokens, entries, offsets)
