"""/v1/score: how likely each label is, after a query and each of some items."""

import math
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field, StrictInt

from appliance.access.keys import Scope
from appliance.frontend.api.openai.common import usage
from appliance.frontend.api.pooling.reranking import PairsRequest, score_pairs
from appliance.frontend.context import FrontendContext, NamedFrontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import AnyPrompts, Label, SamplingDefaults, SamplingFields
from appliance.frontend.inputs.job import FieldValue, Job, JobSpec
from appliance.frontend.inputs.known_fields import POOLING_FIELDS, unsupported_fields
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.renderer import NonStreamingRenderer, require_finished
from appliance.frontend.outputs.response import GenerationResponse
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


class ScoreRequest(Body):
    """The body of /v1/score."""

    unsupported = unsupported_fields("", base=POOLING_FIELDS, temperature=(1,))

    model: Label = "default"
    lora_path: Label | None = None
    extra_key: Label = ""
    cache_salt: Label = ""
    query: AnyPrompts = ""
    items: AnyPrompts
    label_token_ids: Annotated[
        list[StrictInt], Field(min_length=1, max_length=limits.MAX_LOGPROB_IDS, fail_fast=True)
    ]
    apply_softmax: bool = False
    item_first: bool = False


@router.post("/score", openapi_extra=needs(Scope.INFERENCE))
@router.post("/v1/score", openapi_extra=needs(Scope.INFERENCE))
async def score(
    body: PairsRequest | ScoreRequest, request: Request, frontend: NamedFrontend
) -> Response:
    """Takes SGLang's labels for a model that generates, or vLLM's pairs for a reranker."""
    if isinstance(body, PairsRequest):
        return await score_pairs(body, request, frontend)
    caller = caller_of(request)
    exchange = exchange_of(request.scope)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    cost = len(await request.body())
    jobs = await frontend.preprocessing.run(
        request, cost, lambda: _build_jobs(body, model, frontend), is_slow=True
    )

    def render(generation: Generation) -> dict[str, Any]:
        require_finished(generation)
        scores = [
            _probabilities(choice.next_token_logprobs.requested_logprobs, body.apply_softmax)
            for choice in generation.choices
            if choice.next_token_logprobs
        ]
        name = body.model if "model" in body.model_fields_set else model.name
        return {"object": "scoring", "model": name, "scores": scores, "usage": usage(generation)}

    call = ApiCall(
        caller=caller, exchange=exchange, jobs=jobs, stream_interval=None, name=exchange.id
    )
    return GenerationResponse(frontend.service, call, NonStreamingRenderer(render))


def _build_jobs(body: ScoreRequest, model: SelectedModel, frontend: FrontendContext) -> list[Job]:
    """For each item, a job that samples nothing, and reports the labels' next-token logprobs."""
    joined = _joined_prompts(body)
    frontend.prompts.check_ids("label_token_ids", body.label_token_ids)
    neutral = SamplingFields(**SamplingDefaults().model_dump())  # Whatever the model's defaults.
    logprob_options = LogprobOptions(ids=tuple(body.label_token_ids))
    specs = [
        JobSpec(
            model=model,
            prompt=FieldValue("items", prompt),
            sampling=neutral,
            max_tokens=FieldValue("max_tokens", 0),
            logprob_options=logprob_options,
            salt=(body.extra_key, body.cache_salt),
            may_truncate=False,
        )
        for prompt in frontend.prompts.tokenize("items", joined)
    ]
    return frontend.jobs.build(specs, frontend.service.info.max_request_tokens)


def _joined_prompts(body: ScoreRequest) -> list[Any]:
    """The query joined with each item: all text, or all token ids."""
    given = body.items
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    items = given if is_batch else [given]
    query = body.query or ([] if isinstance(items[0], list) else "")
    if not isinstance(query, str | list) or set(map(type, items)) != {type(query)}:
        raise invalid("items", "give the query and the items both as text, or both as token ids")
    if len(query) * len(items) > limits.MAX_REPEATED_TEXT:
        raise invalid("items", "the query would be repeated too often: send fewer at once")
    return [item + query if body.item_first else query + item for item in items]


def _probabilities(logprobs: list[float], apply_softmax: bool) -> list[float]:
    """The labels' probabilities: over the vocabulary, or with softmax among themselves."""
    if not apply_softmax:
        return [*map(math.exp, logprobs)]
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
