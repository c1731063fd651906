"""The gRPC methods Generate and Embed."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from smg_grpc_proto import sglang_scheduler_pb2 as pb

from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.grpc.request import GRPC_FIELD_NAMES, as_body, check_lengths
from appliance.frontend.api.pooling.calls import PoolingRequest, prepare_pooling
from appliance.frontend.api.pooling.jobs import Purpose, vectors
from appliance.frontend.api.sglang.generate import prepare_call
from appliance.frontend.generation.choice import Choice
from appliance.frontend.inputs.body import ValidationContext
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.json_budget import JsonBudget
from appliance.frontend.inputs.thread_pools import ID_BYTES_PER_COST
from appliance.frontend.outputs.renderer import MAX_INLINE_VALUES, StreamCursor, num_reply_values
from appliance.protocol.output import TokenLogprobs
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of


async def generate(message: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    frontend = rpc.frontend
    _check_limits(message, rpc)
    validation = ValidationContext(ignored=exchange_of(rpc.request.scope).ignored)
    with rename_error_fields(GRPC_FIELD_NAMES):
        body = await frontend.preprocessing.run(
            rpc.request,
            rpc.num_bytes // ID_BYTES_PER_COST,
            lambda: as_body(message, frontend.prompts.hidden_size, validation),
        )
        call = await prepare_call(body, rpc.num_bytes, rpc.request, frontend, is_grpc=True)
        await frontend.service.compile_grammars(call)
    cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)

    def render(choices: list[Choice]) -> list[Any]:
        return [
            pb.GenerateResponse(request_id=call.name, **fields)
            for choice in choices
            for fields in _responses(
                choice, cursors[choice.index] if call.stream_interval else None
            )
        ]

    def is_large(choice: Choice) -> bool:
        # Only a first or a last response holds more than the newest tokens.
        is_first_or_last = choice.finish_reason is not None or not cursors[choice.index].has_started
        return is_first_or_last and num_reply_values(choice) > MAX_INLINE_VALUES

    with frontend.service.generate(call) as generation:
        rpc.trailers.update(generation.headers)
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


async def embed(message: Any, rpc: Rpc) -> Any:
    """Embeds one prompt. As on /encode, a model with a classifier head gives its scores."""
    frontend = rpc.frontend
    _check_limits(message, rpc)
    if message.mm_inputs.ListFields():
        raise invalid("mm_inputs", "this server embeds only text")
    if any(message.token_type_ids):
        raise invalid("token_type_ids", "send a pair as two texts, with is_cross_encoder")
    purpose: Purpose
    if message.is_cross_encoder or message.texts:
        if not message.is_cross_encoder or len(message.texts) != 2:
            raise invalid("texts", "give a query and one document, with is_cross_encoder")
        purpose = "rerank"
        query, document = message.texts
        prompts = FieldValue("texts", document)
    else:
        purpose = frontend.pooling.encode_purpose
        query = None
        prompts = FieldValue("input_ids", [*message.tokenized.input_ids])
    with rename_error_fields(GRPC_FIELD_NAMES):
        rank = message.data_parallel_rank or None  # This message cannot tell rank 0 from none.
        body = PoolingRequest.read({"rid": message.request_id or None, "data_parallel_rank": rank})
    call = await prepare_pooling(
        purpose, body, prompts, rpc.request, frontend, body_bytes=rpc.num_bytes, query=query
    )
    with frontend.service.generate(call) as generation:
        rpc.trailers.update(generation.headers)
        await generation.changes()
        (vector,) = vectors(generation, frontend.pooling.require(purpose)).tolist()
    return pb.EmbedResponse(
        embedding=vector, embedding_dim=len(vector), prompt_tokens=generation.prompt_tokens
    )


def _check_limits(message: Any, rpc: Rpc) -> None:
    """Applies the limits that come before any work, as `BodyReader` does for HTTP."""
    rpc.frontend.call_limits.admit(caller_of(rpc.request), exchange_of(rpc.request.scope))
    check_lengths(message, JsonBudget(rpc.frontend.config.http.max_body_bytes).max_values)


def _responses(choice: Choice, cursor: StreamCursor | None) -> Iterator[dict[str, Any]]:
    """The fields of a choice's next responses: a `chunk` if it streams, and at last a `complete`.

    A stream has every token in a chunk first, since gateways read none from the last message.
    """
    counts = {
        "index": choice.index,
        "prompt_tokens": len(choice.request.prompt),
        "completion_tokens": len(choice.tokens),
        "cached_tokens": choice.cached_tokens,
        "reasoning_tokens": choice.num_reasoning_tokens,
    }
    if cursor:
        delta = cursor.advance(choice)
        if tokens := choice.tokens[delta.token_range]:
            logprobs = _logprobs(choice, delta.token_range, with_prompt=delta.is_first)
            yield {"chunk": {"token_ids": tokens, **counts, **logprobs}}
    if not choice.finish_reason:
        return
    complete = {
        "output_ids": choice.tokens,
        "finish_reason": choice.finish_reason.value,
        "spec_accepted_tokens": choice.num_accepted_drafts,
        "spec_draft_tokens": choice.num_draft_tokens,
        **counts,
        **_logprobs(choice, slice(None), with_prompt=True),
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


def _logprobs(choice: Choice, token_range: slice, with_prompt: bool) -> dict[str, Any]:
    options = choice.request.logprob_options
    if not options:
        return {}
    entries = choice.logprobs[token_range]
    requested = []
    if options.ids:  # These are given for the next position even if it has no token.
        with_next = [*entries, choice.next_token_logprobs]
        requested = [
            {"values": entry.requested_logprobs, "token_ids": options.ids}
            for entry in with_next
            if entry
        ]
    fields: dict[str, Any] = {
        "output_logprobs": {
            "token_ids": choice.tokens[token_range],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": _top_logprobs(entries) if options.top else [],
            "token_ids_logprobs": requested,
        }
    }
    if not with_prompt or options.prompt_from is None:
        return fields
    if prompt := choice.request.prompt[options.prompt_from :]:
        entries = choice.first_sample.prompt_logprobs  # An abort cuts them short.
        fields["input_logprobs"] = {
            "token_ids": prompt[: len(entries) + 1],
            "token_logprobs": [{}, *({"value": entry.logprob} for entry in entries)],
            "top_logprobs": [{}, *_top_logprobs(entries)] if options.top else [],
        }
    return fields


def _top_logprobs(entries: Sequence[TokenLogprobs]) -> list[dict[str, Any]]:
    return [{"values": entry.top_logprobs, "token_ids": entry.top_ids} for entry in entries]
