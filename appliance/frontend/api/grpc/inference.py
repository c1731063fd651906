"""Generate and Embed."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from smg_grpc_proto import sglang_scheduler_pb2 as pb

from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.grpc.request import NAMES, as_body, check_lengths
from appliance.frontend.api.pooling.jobs import Purpose, vectors
from appliance.frontend.api.pooling.routes import PoolingRequest, prepare_pooling
from appliance.frontend.api.sglang.generate import prepare_call
from appliance.frontend.generation.choice import Choice
from appliance.frontend.inputs.body import ValidationContext
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.json_budget import JsonBudget
from appliance.frontend.inputs.thread_pools import ID_BYTES
from appliance.frontend.outputs.renderer import MAX_INLINE_VALUES, StreamCursor, num_reply_values
from appliance.protocol.output import TokenLogprobs
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of


async def generate(asked: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    frontend = rpc.frontend
    _admit(asked, rpc)
    validation = ValidationContext(ignored=exchange_of(rpc.request.scope).ignored)
    with rename_error_fields(NAMES):
        body = await frontend.preprocessing.run(
            rpc.request,
            rpc.size // ID_BYTES,
            lambda: as_body(asked, frontend.jobs.hidden_size, validation),
        )
        call = await prepare_call(body, rpc.size, rpc.request, frontend, merges_all=True)
        await frontend.service.compile(call)
    cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)

    def render(choices: list[Choice]) -> list[Any]:
        return [
            pb.GenerateResponse(request_id=call.name, **part)
            for choice in choices
            for part in _parts(choice, cursors[choice.index] if call.stream_interval else None)
        ]

    def is_large(choice: Choice) -> bool:
        is_whole = choice.finish_reason or not cursors[choice.index].started
        return bool(is_whole) and num_reply_values(choice) > MAX_INLINE_VALUES

    with frontend.service.generate(call) as generation:
        rpc.headers.update(generation.headers)
        while True:
            changed = await generation.changes()
            choices = changed if call.stream_interval else generation.choices
            if any(map(is_large, choices)):
                replies = await asyncio.to_thread(render, [c.snapshot() for c in choices])
            else:
                replies = render(choices)
            for reply in replies:
                yield reply
            if not changed:
                return


async def embed(asked: Any, rpc: Rpc) -> Any:
    """As /encode, a model with a score head gives its scores."""
    frontend, query = rpc.frontend, None
    _admit(asked, rpc)
    if asked.mm_inputs.ListFields():
        raise invalid("mm_inputs", "this server embeds only text")
    if any(asked.token_type_ids):
        raise invalid("token_type_ids", "send a pair as two texts, with is_cross_encoder")
    is_scored = frontend.config.model.pooling and frontend.config.model.pooling.labels
    purpose: Purpose = "classify" if is_scored else "embed"
    given = FieldValue("input_ids", [*asked.tokenized.input_ids])
    if asked.is_cross_encoder or asked.texts:
        if not asked.is_cross_encoder or len(asked.texts) != 2:
            raise invalid("texts", "give a query and one document, with is_cross_encoder")
        purpose, query, given = "rerank", asked.texts[0], FieldValue("texts", asked.texts[1])
    with rename_error_fields(NAMES):  # This message cannot tell rank 0 from none.
        pin = {"data_parallel_rank": asked.data_parallel_rank or None}
        body = PoolingRequest.read({"rid": asked.request_id or None} | pin)
    call = await prepare_pooling(purpose, body, given, rpc.size, rpc.request, frontend, query)
    with frontend.service.generate(call) as generation:
        rpc.headers.update(generation.headers)
        await generation.changes()
        (vector,) = vectors(generation, frontend.pooling.require(purpose)).tolist()
    return pb.EmbedResponse(
        embedding=vector, embedding_dim=len(vector), prompt_tokens=generation.prompt_tokens
    )


def _admit(asked: Any, rpc: Rpc) -> None:
    """Applies the limits that come before any work, as the intake of HTTP bodies does."""
    rpc.frontend.call_limits.admit(caller_of(rpc.request), exchange_of(rpc.request.scope))
    check_lengths(asked, JsonBudget(rpc.frontend.config.http.max_body_bytes).max_values)


def _parts(choice: Choice, cursor: StreamCursor | None) -> Iterator[dict[str, Any]]:
    """A stream has every token in a chunk first, since gateways read none from the last message."""
    counts = {
        "index": choice.index,
        "prompt_tokens": len(choice.request.prompt),
        "completion_tokens": len(choice.tokens),
        "cached_tokens": choice.cached_tokens,
        "reasoning_tokens": choice.num_reasoning_tokens,
    }
    if cursor:
        is_first, _, new = cursor.advance(choice)
        if tokens := choice.tokens[new]:
            yield {"chunk": {"token_ids": tokens, **counts, **_logprobs(choice, new, is_first)}}
    if not choice.finish_reason:
        return
    complete = {
        "output_ids": choice.tokens,
        "finish_reason": choice.finish_reason.value,
        "spec_accepted_tokens": choice.num_accepted_drafts,
        "spec_draft_tokens": choice.drafts,
        **counts,
        **_logprobs(choice, slice(None), True),
    }
    if choice.matched_stop is not None:
        is_text = isinstance(choice.matched_stop, str)
        complete["matched_stop_str" if is_text else "matched_token_id"] = choice.matched_stop
    if choice.hidden:
        complete["all_hidden_states"] = [
            {"values": values, "layer": -1, "position": position}
            for position, values in enumerate(choice.hidden_states().tolist())
        ]
    yield {"complete": complete}


def _logprobs(choice: Choice, new: slice, with_prompt: bool) -> dict[str, Any]:
    if not (logprob_options := choice.request.logprob_options):
        return {}
    scores = choice.logprobs[new]
    asked = [*scores, *filter(None, [choice.next_token_logprobs])] if logprob_options.ids else []
    fields: dict[str, Any] = {
        "output_logprobs": {
            "token_ids": choice.tokens[new],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": _tops(scores) if logprob_options.top else [],
            "token_ids_logprobs": [
                {"values": s.requested_logprobs, "token_ids": logprob_options.ids} for s in asked
            ],
        }
    }
    start = logprob_options.prompt_from
    if with_prompt and start is not None and (prompt := choice.request.prompt[start:]):
        scores = choice.first_sample.prompt_logprobs  # An abort cuts them short.
        fields["input_logprobs"] = {
            "token_ids": prompt[: len(scores) + 1],
            "token_logprobs": [{}, *({"value": score.logprob} for score in scores)],
            "top_logprobs": [{}, *_tops(scores)] if logprob_options.top else [],
        }
    return fields


def _tops(scores: Sequence[TokenLogprobs]) -> list[dict[str, Any]]:
    return [{"values": score.top_logprobs, "token_ids": score.top_ids} for score in scores]
