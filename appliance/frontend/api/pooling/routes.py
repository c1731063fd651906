"""/v1/embeddings, /encode, /classify and /v1/classify."""

import base64
import time
from typing import Literal

import numpy as np
from fastapi import Request, Response
from msgspec import Raw, json

from appliance.access.keys import Scope
from appliance.frontend.api.pooling.calls import (
    Floats,
    PoolingRequest,
    list_reply,
    meta_infos,
    respond,
    sigmoid,
)
from appliance.frontend.api.pooling.jobs import Purpose
from appliance.frontend.api.sglang.batch_fields import is_batch, prompt_field
from appliance.frontend.context import Frontend, NamedFrontend
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.fields import (
    AnyPrompts,
    IdPrompts,
    TextPrompts,
)
from appliance.frontend.inputs.job import FieldValue
from appliance.web.routing import needs, new_router

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)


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


@router.post("/v1/embeddings", openapi_extra=_INFERENCE)
async def embeddings(
    body: EmbeddingsRequest, request: Request, frontend: NamedFrontend
) -> Response:
    def encoded(vector: Floats) -> object:
        if body.encoding_format == "float":
            return _as_json(vector)
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def render(generation: Generation, table: Floats) -> object:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(table)
        ]
        return list_reply(body, generation, data)

    return await respond("embed", body, FieldValue("input", body.input), render, request, frontend)


@router.post("/encode", openapi_extra=_INFERENCE)
@router.put("/encode", openapi_extra=_INFERENCE)
async def encode(body: EncodeRequest, request: Request, frontend: NamedFrontend) -> Response:
    """Embeds prompts. As in SGLang, a model with a classifier head gives its scores here too."""
    return await _respond_as_sglang(frontend.pooling.encode_purpose, body, request, frontend)


@router.post("/classify", openapi_extra=_INFERENCE)
@router.put("/classify", openapi_extra=_INFERENCE)
async def classify(body: EncodeRequest, request: Request, frontend: NamedFrontend) -> Response:
    return await _respond_as_sglang("classify", body, request, frontend)


@router.post("/v1/classify", openapi_extra=_INFERENCE)
async def classify_with_labels(
    body: ClassifyRequest, request: Request, frontend: NamedFrontend
) -> Response:
    labels = frontend.pooling.require("classify").labels

    def render(generation: Generation, table: Floats) -> object:
        probabilities = _softmax(table) if len(labels) > 1 else sigmoid(table)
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
        return head | list_reply(body, generation, data)

    return await respond(
        "classify", body, FieldValue("input", body.input), render, request, frontend
    )


async def _respond_as_sglang(
    purpose: Purpose, body: EncodeRequest, request: Request, frontend: Frontend
) -> Response:
    prompts = prompt_field(text=body.text, input_ids=body.input_ids)

    def render(generation: Generation, table: Floats) -> object:
        pairs = zip(map(_as_json, table), meta_infos(generation), strict=True)
        replies = [{"embedding": vector, "meta_info": meta} for vector, meta in pairs]
        return replies if is_batch(prompts) else replies[0]

    return await respond(purpose, body, prompts, render, request, frontend)


def _as_json(vector: Floats) -> Raw:
    """The JSON of one vector. Encoding a whole table at once would hold the GIL for long."""
    return Raw(json.encode(vector.tolist()))


def _softmax(table: Floats) -> Floats:
    weights = np.exp(table - table.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
