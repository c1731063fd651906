"""What all pooling routes share: their common fields, and the way from a body to vectors."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import Request, Response
from msgspec.structs import replace
from numpy.typing import NDArray
from pydantic import Field

from appliance.frontend.api.pooling.jobs import Purpose, vectors
from appliance.frontend.api.sglang.batch_fields import request_ids
from appliance.frontend.context import Frontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import (
    Label,
    PerPrompt,
    Priority,
)
from appliance.frontend.inputs.job import FieldValue, Job, truncation_headers
from appliance.frontend.inputs.known_fields import POOLING_FIELDS
from appliance.frontend.inputs.replica_routing import Rank
from appliance.frontend.outputs.renderer import NonStreamingRenderer
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of

Floats = NDArray[np.float32]


class PoolingRequest(Body):
    """The fields that every pooling route takes."""

    unsupported = POOLING_FIELDS

    model: Label = "default"
    lora_path: Label | None = None
    rid: PerPrompt[Label] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    normalize: bool | None = None  # None: as the model's files say.
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1 is as `truncate`.
    priority: Priority = 0
    extra_key: Label = ""
    cache_salt: Label = ""
    data_parallel_rank: Rank = None
    routed_dp_rank: Rank = None

    @property
    def reranking_instruction(self) -> str | None:
        return None


async def respond(
    purpose: Purpose,
    body: PoolingRequest,
    prompts: FieldValue,
    render: Callable[[Generation, Floats], object],
    request: Request,
    frontend: Frontend,
    query: str | list[str] | None = None,
) -> Response:
    """The response of any pooling route, whose `render` gets the vector of each prompt."""
    body_bytes = len(await request.body())
    call = await prepare_pooling(
        purpose, body, prompts, request, frontend, body_bytes=body_bytes, query=query
    )
    pooling = frontend.pooling.require(purpose)

    def render_vectors(generation: Generation) -> object:
        return render(generation, vectors(generation, pooling, body.dimensions, body.normalize))

    return GenerationResponse(frontend.service, call, NonStreamingRenderer(render_vectors))


async def prepare_pooling(
    purpose: Purpose,
    body: PoolingRequest,
    prompts: FieldValue,
    request: Request,
    frontend: Frontend,
    *,
    body_bytes: int,
    query: str | list[str] | None = None,
) -> ApiCall:
    """Checks and tokenizes a pooling request, and returns the call that is ready to run."""
    caller = caller_of(request)
    exchange = exchange_of(request.scope)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    pooling = frontend.pooling.require(purpose)
    vector_size = frontend.config.model.vector_size
    if body.dimensions and pooling.labels:
        raise invalid("dimensions", "scores cannot be cut")
    if body.dimensions and body.dimensions > vector_size:
        raise invalid("dimensions", f"there are {vector_size}")
    if body.normalize is not None and pooling.labels:
        raise invalid("normalize", "it is for embeddings, and this model gives scores")
    truncate = body.truncate or body.truncate_prompt_tokens is not None
    max_length = frontend.service.info.max_request_tokens
    if (wanted := body.truncate_prompt_tokens) is not None and wanted != -1:
        if not 0 < wanted <= max_length:
            raise invalid("truncate_prompt_tokens", f"give -1, or 1 to {max_length:,}")
        max_length = wanted
    instruction = body.reranking_instruction
    jobs = await frontend.preprocessing.run(
        request,
        body_bytes,
        lambda: frontend.pooling.build(model, prompts, max_length, truncate, query, instruction),
        is_slow=truncate or query is not None,
    )
    priority = frontend.config.requests.engine_priority(body.priority)
    jobs = [_with_priority_and_salt(job, priority, body) for job in jobs]
    exchange.reply_headers |= truncation_headers(jobs)
    name, choice_names = request_ids(body.rid, exchange.id, num_prompts=len(jobs), n=1)
    return ApiCall(
        caller=caller,
        exchange=exchange,
        jobs=frontend.job_router.pin_replica(jobs, body),
        stream_interval=None,
        name=name,
        choice_names=choice_names,
    )


def _with_priority_and_salt(job: Job, priority: int, body: PoolingRequest) -> Job:
    salt = body.extra_key, body.cache_salt
    if not (priority or any(salt)):
        return job
    identity = replace(job.request.identity, salt=salt if any(salt) else ())
    return job.with_request(identity=identity, priority=priority)


def list_reply(body: PoolingRequest, generation: Generation, data: list[Any]) -> dict[str, Any]:
    model = body.model if "model" in body.model_fields_set else generation.choices[0].model
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], generation.prompt_tokens)
    return {"object": "list", "data": data, "model": model, "usage": usage}


def meta_infos(generation: Generation) -> list[dict[str, Any]]:
    return [
        {
            "id": names[-1],
            "prompt_tokens": len(choice.request.prompt),
            "cached_tokens": choice.cached_tokens,
            **choice.weight_version_fields(),
        }
        for choice, names in zip(generation.choices, generation.call.choice_names, strict=True)
    ]


def sigmoid(table: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -table)), np.float32)
