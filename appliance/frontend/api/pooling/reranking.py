"""A reranker's routes: /v1/rerank as SGLang's, /rerank and /v2/rerank as Cohere's, and /score."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from appliance.access.keys import Scope
from appliance.frontend.api.pooling.calls import (
    Floats,
    PoolingRequest,
    list_reply,
    meta_infos,
    respond,
    sigmoid,
)
from appliance.frontend.context import Frontend, NamedFrontend
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.fields import as_list
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.web.errors import invalid
from appliance.web.routing import needs, new_router

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)
_Query = Annotated[str, Field(min_length=1)]
_Document = Annotated[str, BeforeValidator(lambda d: d.get("text") if isinstance(d, dict) else d)]
_SOME = Field(max_length=limits.MAX_PROMPTS, fail_fast=True)
_Documents = Annotated[list[_Document], _SOME, BeforeValidator(as_list)]
_QUERY_NAMES = "queries", "text_1", "data_1"


class _RerankerRequest(PoolingRequest):
    """The fields that all of a reranker's routes take."""

    documents: _Documents
    instruct: str | None = None
    max_tokens_per_query: Annotated[int, Field(ge=0)] = 0  # 0 is no limit, as in the next.
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0

    @property
    def reranking_instruction(self) -> str | None:
        return self.instruct


class RerankRequest(_RerankerRequest):
    """The body of /v1/rerank."""

    synonyms = (("top_n", "top_k"), ("instruct", "instruction"))

    query: _Query
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True

    def ranking(self, scores: Floats) -> list[int]:
        best_first: list[int] = np.argsort(-scores, kind="stable")[: self.top_n or None].tolist()
        return best_first


class CohereRerankRequest(RerankRequest):
    """The body of /rerank and /v2/rerank."""

    top_n: Annotated[int, Field(ge=0)] | None = None  # vLLM's clients send 0 for all.
    use_activation: bool = True


class PairsRequest(_RerankerRequest):
    """vLLM's body of /score: one query for all documents, or one for each."""

    synonyms = (
        _QUERY_NAMES,
        ("documents", "text_2", "data_2", "items"),
        ("instruct", "instruction"),
    )

    queries: Annotated[list[_Query], _SOME, BeforeValidator(as_list)]
    use_activation: bool = True

    @classmethod
    def fits(cls, data: dict[str, Any]) -> bool:
        return any(data.get(name) is not None for name in _QUERY_NAMES)


@router.post("/v1/rerank", openapi_extra=_INFERENCE)
@router.put("/v1/rerank", openapi_extra=_INFERENCE)
async def rerank(body: RerankRequest, request: Request, frontend: NamedFrontend) -> Response:
    is_sigmoid = frontend.pooling.require("rerank").is_sigmoid

    def render(generation: Generation, scores: Floats) -> object:
        scores = sigmoid(scores) if is_sigmoid else scores
        infos = meta_infos(generation)
        return [
            {"score": float(scores[index]), "index": index, "meta_info": infos[index]}
            | ({"document": body.documents[index]} if body.return_documents else {})
            for index in body.ranking(scores)
        ]

    return await _respond(body, body.query, render, request, frontend)


@router.post("/rerank", openapi_extra=_INFERENCE)
@router.post("/v2/rerank", openapi_extra=_INFERENCE)
async def cohere_rerank(
    body: CohereRerankRequest, request: Request, frontend: NamedFrontend
) -> Response:
    def render(generation: Generation, logits: Floats) -> object:
        scores = sigmoid(logits) if body.use_activation else logits
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in body.ranking(logits)
        ]
        listed = list_reply(body, generation, results)
        return {
            "id": f"rerank-{generation.call.name}",
            "model": listed["model"],
            "results": results,
            "usage": listed["usage"],
            "meta": {"tokens": {"input_tokens": generation.prompt_tokens}},
        }

    return await _respond(body, body.query, render, request, frontend)


async def score_pairs(body: PairsRequest, request: Request, frontend: Frontend) -> Response:
    if len(body.queries) not in (1, len(body.documents)):
        raise invalid("queries", "give one, or as many as there are documents")

    def render(generation: Generation, logits: Floats) -> object:
        scores = (sigmoid(logits) if body.use_activation else logits).tolist()
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        head = {"id": f"score-{generation.call.name}", "created": int(time.time())}
        return head | list_reply(body, generation, data)

    query = body.queries[0] if len(body.queries) == 1 else body.queries
    return await _respond(body, query, render, request, frontend)


async def _respond(
    body: _RerankerRequest,
    query: str | list[str],
    render: Callable[[Generation, Floats], object],
    request: Request,
    frontend: Frontend,
) -> Response:
    """`render` gets the logit of each document."""
    if body.instruct and not frontend.config.model.causal_reranking:
        raise invalid("instruct", "this model takes no instruction: leave it out")
    if not body.documents:
        raise invalid("documents", "give at least one")
    repeated = len(body.instruct or "") + (len(query) if isinstance(query, str) else 0)
    if repeated * len(body.documents) > limits.MAX_REPEATED_TEXT:
        raise invalid("documents", "the query would be repeated too often: send fewer at once")
    documents = body.documents
    if body.max_tokens_per_query or body.max_tokens_per_doc:
        frontend.pooling.require("rerank")
        encoder = frontend.prompts.encoder("documents")
        query, documents = await frontend.preprocessing.run(
            request, len(await request.body()), lambda: _cut(body, query, encoder), is_slow=True
        )
    return await respond(
        "rerank",
        body,
        FieldValue("documents", documents),
        lambda generation, table: render(generation, table[:, 0]),
        request,
        frontend,
        query=query,
    )


def _cut(
    body: _RerankerRequest, query: str | list[str], encoder: TextEncoder
) -> tuple[str | list[str], list[str]]:
    """The query or queries, and the documents, each within the request's limit for it."""

    def cut(field: str, text: str, num_tokens: int) -> str:
        return encoder.cut(field, text, num_tokens) if num_tokens else text

    documents = [cut("documents", text, body.max_tokens_per_doc) for text in body.documents]
    if isinstance(query, str):
        return cut("query", query, body.max_tokens_per_query), documents
    return [cut("queries", text, body.max_tokens_per_query) for text in query], documents
