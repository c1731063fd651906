"""/v1/embeddings, /encode, /classify, /v1/classify and /v1/rerank."""

import base64
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from msgspec import Raw, json
from msgspec.structs import replace
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from appliance.access.keys import Scope
from appliance.frontend.api.pooling.jobs import Purpose, vectors
from appliance.frontend.api.sglang.batch_fields import is_batch, prompt_field, request_ids
from appliance.frontend.context import Frontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import (
    AnyPrompts,
    IdPrompts,
    Label,
    PerPrompt,
    Priority,
    TextPrompts,
)
from appliance.frontend.inputs.job import FieldValue, Job, truncation_headers
from appliance.frontend.inputs.known_fields import POOLING_FIELDS
from appliance.frontend.inputs.replica_routing import Rank
from appliance.frontend.outputs.renderer import NonStreamingRenderer
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)
_Floats = NDArray[np.float32]


class PoolingRequest(Body):
    """The fields that every pooling route takes."""

    unsupported = POOLING_FIELDS

    model: Label = "default"
    lora_path: Label | None = None
    rid: PerPrompt[Label] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    normalize: bool | None = None  # None: as the model's files say.
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # To the context, as `truncate` does.
    priority: Priority = 0
    extra_key: Label = ""
    cache_salt: Label = ""
    data_parallel_rank: Rank = None
    routed_dp_rank: Rank = None


class EmbeddingsRequest(PoolingRequest):
    """The body of /v1/embeddings."""

    synonyms = (("normalize", "use_activation"),)

    input: AnyPrompts
    encoding_format: Literal["float", "base64"] = "float"


class ClassifyRequest(PoolingRequest):
    """The body of /v1/classify."""

    input: AnyPrompts


class EncodeRequest(PoolingRequest):
    """The body of /encode and /classify."""

    synonyms = EmbeddingsRequest.synonyms

    text: TextPrompts = None
    input_ids: IdPrompts = None


_Document = Annotated[str, BeforeValidator(lambda d: d.get("text") if isinstance(d, dict) else d)]


class RerankRequest(PoolingRequest):
    """The body of /v1/rerank."""

    synonyms = (("top_n", "top_k"), ("instruct", "instruction"))

    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[_Document], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    instruct: str | None = None


@router.post("/v1/embeddings", openapi_extra=_INFERENCE)
async def embeddings(body: EmbeddingsRequest, request: Request, frontend: Frontend) -> Response:
    def encoded(vector: _Floats) -> object:
        if body.encoding_format == "float":
            return _as_json(vector)
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def render(generation: Generation, table: _Floats) -> object:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(table)
        ]
        return _list_reply(body, generation, data)

    return await _respond("embed", body, FieldValue("input", body.input), render, request, frontend)


@router.post("/encode", openapi_extra=_INFERENCE)
@router.put("/encode", openapi_extra=_INFERENCE)
async def encode(body: EncodeRequest, request: Request, frontend: Frontend) -> Response:
    """Embeds prompts. As in SGLang, a model with a classifier head gives its scores here too."""
    return await _respond_as_sglang(frontend.pooling.encode_purpose, body, request, frontend)


@router.post("/classify", openapi_extra=_INFERENCE)
@router.put("/classify", openapi_extra=_INFERENCE)
async def classify(body: EncodeRequest, request: Request, frontend: Frontend) -> Response:
    return await _respond_as_sglang("classify", body, request, frontend)


@router.post("/v1/classify", openapi_extra=_INFERENCE)
async def classify_with_labels(
    body: ClassifyRequest, request: Request, frontend: Frontend
) -> Response:
    labels = frontend.pooling.require("classify").labels

    def render(generation: Generation, table: _Floats) -> object:
        probabilities = _softmax(table) if len(labels) > 1 else _sigmoid(table)
        data = [
            {
                "index": i,
                "label": labels[row.argmax()],
                "probs": row.tolist(),
                "num_classes": len(row),
            }
            for i, row in enumerate(probabilities)
        ]
        head = {"id": f"classify-{generation.call.name}", "created": int(time.time())}
        return head | _list_reply(body, generation, data)

    return await _respond(
        "classify", body, FieldValue("input", body.input), render, request, frontend
    )


@router.post("/v1/rerank", openapi_extra=_INFERENCE)
@router.put("/v1/rerank", openapi_extra=_INFERENCE)
async def rerank(body: RerankRequest, request: Request, frontend: Frontend) -> Response:
    if body.instruct and not frontend.config.model.causal_reranking:
        raise invalid("instruct", "this model takes no instruction: leave it out")
    pooling = frontend.pooling.require("rerank")
    if (len(body.query) + len(body.instruct or "")) * len(
        body.documents
    ) > limits.MAX_REPEATED_TEXT:
        raise invalid("documents", "the query would be repeated too often: send fewer at once")

    def render(generation: Generation, table: _Floats) -> object:
        scores = (_sigmoid(table) if pooling.is_sigmoid else table)[:, 0]
        meta_infos = _meta_infos(generation)
        results = []
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist():
            result = {"score": float(scores[index]), "index": index, "meta_info": meta_infos[index]}
            if body.return_documents:
                result["document"] = body.documents[index]
            results.append(result)
        return results

    documents = FieldValue("documents", body.documents)
    return await _respond("rerank", body, documents, render, request, frontend, query=body.query)


async def _respond_as_sglang(
    purpose: Purpose, body: EncodeRequest, request: Request, frontend: Frontend
) -> Response:
    prompts = prompt_field(text=body.text, input_ids=body.input_ids)

    def render(generation: Generation, table: _Floats) -> object:
        pairs = zip(map(_as_json, table), _meta_infos(generation), strict=True)
        replies = [{"embedding": vector, "meta_info": meta} for vector, meta in pairs]
        return replies if is_batch(prompts) else replies[0]

    return await _respond(purpose, body, prompts, render, request, frontend)


async def _respond(
    purpose: Purpose,
    body: PoolingRequest,
    prompts: FieldValue,
    render: Callable[[Generation, _Floats], object],
    request: Request,
    frontend: Frontend,
    query: str | None = None,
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
    query: str | None = None,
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
    instruction = body.instruct if isinstance(body, RerankRequest) else None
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


def _list_reply(body: PoolingRequest, generation: Generation, data: list[Any]) -> dict[str, Any]:
    model = body.model if "model" in body.model_fields_set else generation.choices[0].model
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], generation.prompt_tokens)
    return {"object": "list", "data": data, "model": model, "usage": usage}


def _meta_infos(generation: Generation) -> list[dict[str, Any]]:
    return [
        {
            "id": names[-1],
            "prompt_tokens": len(choice.request.prompt),
            "cached_tokens": choice.cached_tokens,
            **choice.weight_version_fields(),
        }
        for choice, names in zip(generation.choices, generation.call.choice_names, strict=True)
    ]


def _as_json(vector: _Floats) -> Raw:
    """The JSON of one vector. Encoding a whole table at once would hold the GIL for long."""
    return Raw(json.encode(vector.tolist()))


def _sigmoid(table: _Floats) -> _Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -table)), np.float32)


def _softmax(table: _Floats) -> _Floats:
    weights = np.exp(table - table.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
