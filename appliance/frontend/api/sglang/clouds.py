"""The routes that Vertex AI and SageMaker call."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat import chat_completions
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.completions import CompletionRequest, completions
from appliance.frontend.api.pooling.reranking import (
    CohereRerankRequest,
    PairsRequest,
    cohere_rerank,
    score_pairs,
)
from appliance.frontend.api.pooling.routes import (
    ClassifyRequest,
    EmbeddingsRequest,
    classify_with_labels,
    embeddings,
)
from appliance.frontend.api.sglang.generate import prepare
from appliance.frontend.api.sglang.request import GenerateRequest
from appliance.frontend.context import Frontend, NamedFrontend
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.known_fields import GENERATION_FIELDS, unsupported_fields
from appliance.frontend.inputs.thread_pools import ID_BYTES_PER_COST
from appliance.frontend.outputs.renderer import NonStreamingRenderer
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import needs, new_router

_BodyT = TypeVar("_BodyT", bound=Body)
_INPUTS = "text", "input_ids", "input_embeds", "image_data", "video_data", "audio_data"


class VertexRequest(Body):
    """Vertex AI's body: the inputs of /generate in `instances`, and the rest in `parameters`."""

    unsupported = unsupported_fields(" ".join(GenerateRequest.forwarded), base=GENERATION_FIELDS)

    instances: Annotated[list[dict[str, Any]], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    parameters: dict[str, Any] = {}


def router_for(vertex_path: str) -> APIRouter:
    """The two routes. Vertex AI names its path in an environment variable."""
    router = new_router()
    router.post(vertex_path, openapi_extra=needs(Scope.INFERENCE))(vertex_generate)
    router.post("/invocations", openapi_extra=needs(Scope.INFERENCE))(invocations)
    return router


async def vertex_generate(body: VertexRequest, request: Request, frontend: Frontend) -> Response:
    if not body.instances:
        return Response("[]", media_type="application/json")
    cost = len(await request.body()) // ID_BYTES_PER_COST
    await frontend.preprocessing.run(request, cost, lambda: _check_instances(body, request))
    columns = {name: [instance.get(name) for instance in body.instances] for name in _INPUTS}
    given = {name: column for name, column in columns.items() if any(column)}
    if body.parameters.get("stream"):
        raise invalid("parameters.stream", "this route does not stream: use /generate")
    generate_body = await frontend.body_reader.validate(
        request, GenerateRequest, lambda: body.parameters | given
    )
    call, renderer = await prepare(generate_body, request, frontend)
    predictions = NonStreamingRenderer(
        lambda generation: {"predictions": renderer.full_reply(generation)}
    )
    return GenerationResponse(frontend.service, call, predictions)


def _check_instances(body: VertexRequest, request: Request) -> None:
    """Refuses or reports what the instances hold beside their inputs."""
    for instance in body.instances:
        for name, value in instance.items():
            if name in _INPUTS or value is None:
                continue
            if GenerateRequest.knows(name):
                raise invalid(f"instances.{name}", "put it into parameters")
            exchange_of(request.scope).ignored.add(f"instances.{name}")


async def invocations(body: dict[str, Any], request: Request, frontend: NamedFrontend) -> Response:
    """Answers as the route whose fields the body has, as vLLM does."""

    async def answer(
        body_type: type[_BodyT], route: Callable[[_BodyT, Request, Frontend], Awaitable[Response]]
    ) -> Response:
        validated = await frontend.body_reader.validate(request, body_type, lambda: body)
        return await route(validated, request, frontend)

    if "messages" in body:
        return await answer(ChatRequest, chat_completions)
    if "prompt" in body:
        return await answer(CompletionRequest, completions)
    if "query" in body:
        return await answer(CohereRerankRequest, cohere_rerank)
    if PairsRequest.fits(body):
        return await answer(PairsRequest, score_pairs)
    if "input" in body and frontend.pooling.encode_purpose == "classify":
        return await answer(ClassifyRequest, classify_with_labels)
    if "input" in body:
        return await answer(EmbeddingsRequest, embeddings)
    raise invalid(
        "messages", "give messages, a prompt, an input, or a query or queries with documents"
    )
