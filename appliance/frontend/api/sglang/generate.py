"""/generate"""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from fastapi import Request, Response
from msgspec.structs import replace

from appliance.access.keys import Scope
from appliance.config.frontend import RequestConfig
from appliance.frontend.api.sglang.request import GenerateRequest, is_batch, sample_ids
from appliance.frontend.context import Frontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import Job, truncation_headers
from appliance.frontend.inputs.thread_pools import ID_BYTES
from appliance.frontend.outputs.renderer import Renderer, StreamCursor
from appliance.frontend.outputs.response import GenerationResponse
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, TokenLogprobs
from appliance.web.errors import ApiError
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.post("/generate", openapi_extra=needs(Scope.INFERENCE))
@router.put("/generate", openapi_extra=needs(Scope.INFERENCE))
async def generate(body: GenerateRequest, request: Request, frontend: Frontend) -> Response:
    return GenerationResponse(frontend.service, *await prepare(body, request, frontend))


async def prepare(
    body: GenerateRequest, request: Request, frontend: Frontend
) -> tuple[ApiCall, Renderer]:
    call = await prepare_call(body, len(await request.body()), request, frontend)
    labels = frontend.jobs.encoder("text").vocabulary if body.return_text_in_logprobs else None
    is_list = is_batch(*body.source) or body.sampling_params[0].n > 1
    ids = [names[-1] for names in call.choice_names]
    return call, _Renderer(frontend.config.requests, ids, is_list, labels)


async def prepare_call(
    body: GenerateRequest, size: int, request: Request, frontend: Frontend, merges_all: bool = False
) -> ApiCall:
    """`size` is the body's, in bytes. `merges_all`: a gateway passes on all of prefill's scores."""
    caller, exchange = caller_of(request), exchange_of(request.scope)
    model = body.model
    if not _is_served(model, request, frontend):  # Gateways put a name of their own there.
        exchange.ignored.add("model")
        model = ""
    named = {name: frontend.models.choose(caller, model, name) for name in {*body.lora_path}}
    models = [named[name] for name in body.lora_path]
    turn = await frontend.sessions.next_turn(caller.tenant, body.session_params)
    config, max_length = frontend.config.requests, frontend.service.info.max_request_tokens
    media_inputs = body.media_inputs()
    loaded = iter(await frontend.media.load(caller.tenant, [*chain.from_iterable(media_inputs)]))
    media = [[next(loaded) for _ in own] for own in media_inputs]
    jobs = await frontend.preprocessing.run(
        request,
        size // ID_BYTES if body.text is None else size,
        lambda: frontend.jobs.build(body.asks(frontend.jobs, models, turn, media), max_length),
        is_slow=any(media) or any(params.is_slow for params in body.sampling_params),
    )
    jobs = [
        _without_prefills_scores(j, merges_all)
        for j in frontend.job_router.place(jobs, body, exchange)
    ]
    exchange.reply_headers |= truncation_headers(jobs)
    name, ids = sample_ids(body.rid, exchange.id, len(jobs), jobs[0].request.n)
    interval = body.sampling_params[0].stream_interval or config.stream_interval
    return ApiCall(caller, exchange, jobs, interval if body.stream else None, name, ids)


def _is_served(model: str, request: Request, frontend: Frontend) -> bool:
    try:
        frontend.models.choose(caller_of(request), model)
    except ApiError as error:
        return error.code != "model_not_found"
    return True


def _without_prefills_scores(job: Job, merges_all: bool) -> Job:
    """Over HTTP a gateway takes only the prompt's own logprobs from the prefill worker."""
    request = job.request
    if not (job.is_decode_only and request.logprob_options) or (
        request.logprob_options.width and not merges_all
    ):
        return job
    logprob_options = replace(request.logprob_options, prompt_from=None)
    return dataclasses.replace(job, request=replace(request, logprob_options=logprob_options))


class _Renderer(Renderer):
    def __init__(
        self, config: RequestConfig, ids: list[str], is_list: bool, labels: Vocabulary | None
    ) -> None:
        self._config = config
        self._ids = ids
        self._is_list = is_list
        self._labels = labels
        self._cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)
        self._logprobs: dict[int, dict[str, list[Any]]] = {}  # All so far, by key.

    def whole(self, generation: Generation) -> object:
        replies = [
            self._reply(generation, choice, cumulative=True) for choice in generation.choices
        ]
        return replies if self._is_list else replies[0]

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        reply = self._reply(generation, choice, cumulative=not self._config.incremental_streaming)
        if self._is_list:
            reply["index"] = choice.index
        return (reply,)

    def _reply(self, generation: Generation, choice: Choice, cumulative: bool) -> dict[str, Any]:
        first, text, new = self._cursors[choice.index].advance(choice)
        meta: dict[str, Any] = {
            "id": self._ids[choice.index],
            "finish_reason": _finish_reason(choice) if choice.finish_reason else None,
            "prompt_tokens": len(choice.request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.cached_tokens,
            **choice.weight_version_fields(),
        }
        if choice.parser:
            meta["reasoning_tokens"] = choice.num_reasoning_tokens
        if choice.finish_reason:
            meta["dp_rank"] = choice.replica
            meta["e2e_latency"] = time.monotonic() - generation.call.exchange.arrived_at
            meta["timings"] = generation.timings()
            meta["num_retractions"] = choice.preemptions
            meta |= choice.routed_experts_fields()
            if self._config.speculates:
                meta |= _draft_counts(choice)
            if choice.job.hidden == "all":
                states, length = choice.hidden_states(), len(choice.request.prompt)
                meta["hidden_states"] = [states[:length].tolist(), *states[length:].tolist()]
        if choice.request.logprob_options:
            lists = self._new_logprobs(choice, first, new)
            if cumulative:
                earlier = self._logprobs.setdefault(choice.index, {key: [] for key in lists})
                for key, entries in lists.items():
                    earlier[key] += entries
                lists = earlier
            meta |= lists
        reply = {
            "output_ids": choice.tokens if cumulative else choice.tokens[new],
            "meta_info": meta,
        }
        return {"text": choice.text if cumulative else text, **reply} if choice.stream else reply

    def _new_logprobs(self, choice: Choice, first: bool, new: slice) -> dict[str, list[Any]]:
        logprob_options = choice.request.logprob_options
        assert logprob_options
        prompt = (
            []
            if logprob_options.prompt_from is None or not first
            else choice.request.prompt[logprob_options.prompt_from :]
        )
        sides: dict[str, tuple[list[int], Sequence[TokenLogprobs | None]]] = {
            "input": (prompt, [None, *choice.first_sample.prompt_logprobs] if prompt else []),
            "output": (choice.tokens[new], choice.logprobs[new]),
        }
        lists: dict[str, list[Any]] = {}
        for side, (tokens, scores) in sides.items():
            lists[f"{side}_token_logprobs"] = [
                self._triple(score.logprob if score else None, token)
                for token, score in zip(tokens, scores, strict=False)  # An abort cuts scores short.
            ]
            if logprob_options.top:
                lists[f"{side}_top_logprobs"] = [
                    [*map(self._triple, score.top_logprobs, score.top_ids)] if score else None
                    for score in scores
                ]
            if (
                logprob_options.ids
            ):  # These are given for the next position even if it has no token.
                after = (
                    [choice.next_token_logprobs]
                    if side == "output" and choice.next_token_logprobs
                    else []
                )
                lists[f"{side}_token_ids_logprobs"] = [
                    [*map(self._triple, score.requested_logprobs, logprob_options.ids)]
                    if score
                    else None
                    for score in [*scores, *after]
                ]
        if choice.job.is_decode_only:  # The gateway puts the prefill worker's in front.
            lists["input_token_logprobs"] = []
        return lists

    def _triple(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        return logprob, token, self._labels.label(token) if self._labels else None


def _draft_counts(choice: Choice) -> dict[str, float]:
    """Every step after the first token counts as one that verifies, with drafts or without."""
    accepted = choice.num_accepted_drafts
    steps = max(len(choice.tokens) - 1 - accepted, 0)
    return {
        "spec_verify_ct": steps,
        "spec_accept_length": 1 + accepted / (steps or 1),
        "spec_accept_rate": accepted / (choice.drafts or 1),
        "spec_num_correct_drafts": accepted,
        "spec_num_proposed_drafts": choice.drafts,
    }


def _finish_reason(choice: Choice) -> dict[str, Any]:
    if choice.finish_reason is FinishReason.STOP:
        return {"type": "stop", "matched": choice.matched_stop}
    if choice.finish_reason is FinishReason.LENGTH:
        return {"type": "length", "length": len(choice.tokens)}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
