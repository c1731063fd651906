"""/v1/score: how likely each label is, after a query and each of some items."""

import math
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field, StrictInt

from appliance.access.keys import Scope
from appliance.frontend.api.openai.common import usage
from appliance.frontend.context import Frontend, FrontendContext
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
    unsupported = unsupported_fields("", base=POOLING_FIELDS, temperature=(1,))

    model: Label = "default"
    lora_path: Label | None = None
    extra_key: Label = ""
    cache_salt: Label = ""
    query: AnyPrompts = ""
    items: AnyPrompts
    label_token_ids: Annotated[
        list[StrictInt], Field(min_length=1, max_length=limits.MAX_SCORED_IDS, fail_fast=True)
    ]
    apply_softmax: bool = False
    item_first: bool = False


@router.post("/v1/score", openapi_extra=needs(Scope.INFERENCE))
async def score(body: ScoreRequest, request: Request, frontend: Frontend) -> Response:
    caller, exchange = caller_of(request), exchange_of(request.scope)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    size = len(await request.body())
    jobs = await frontend.preprocessing.run(
        request, size, lambda: _jobs(body, model, frontend), is_slow=True
    )

    def render(generation: Generation) -> dict[str, Any]:
        require_finished(generation)
        rows = [
            choice.next_token_logprobs.requested_logprobs
            for choice in generation.choices
            if choice.next_token_logprobs
        ]
        scores = [_probabilities(row, body.apply_softmax) for row in rows]
        name = body.model if "model" in body.model_fields_set else model.name
        return {"object": "scoring", "model": name, "scores": scores, "usage": usage(generation)}

    call = ApiCall(caller, exchange, jobs, None, exchange.id)
    return GenerationResponse(frontend.service, call, NonStreamingRenderer(render))


def _jobs(body: ScoreRequest, model: SelectedModel, frontend: FrontendContext) -> list[Job]:
    given = body.items
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    items = given if is_batch else [given]
    query = body.query or (items[0][:0] if isinstance(items[0], str | list) else "")
    if not isinstance(query, str | list) or set(map(type, items)) != {type(query)}:
        raise invalid("items", "give the query and the items both as text, or both as token ids")
    if len(query) * len(items) > limits.MAX_REPEATED_TEXT:
        raise invalid("items", "the query would be repeated too often: send fewer at once")
    joined = [item + query if body.item_first else query + item for item in items]
    frontend.jobs.check_ids("label_token_ids", body.label_token_ids)
    plain = SamplingFields(**SamplingDefaults().model_dump())  # Whatever the model's defaults are.
    logprob_options, nothing = (
        LogprobOptions(ids=tuple(body.label_token_ids)),
        FieldValue("max_tokens", 0),
    )
    salt = body.extra_key, body.cache_salt
    asks = [
        JobSpec(
            model,
            FieldValue("items", prompt),
            plain,
            nothing,
            logprob_options=logprob_options,
            salt=salt,
            may_truncate=False,
        )
        for prompt in frontend.jobs.prompts("items", joined)[1]
    ]
    return frontend.jobs.build(asks, frontend.service.info.max_request_tokens)


def _probabilities(logprobs: list[float], among_themselves: bool) -> list[float]:
    if not among_themselves:
        return [*map(math.exp, logprobs)]
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
