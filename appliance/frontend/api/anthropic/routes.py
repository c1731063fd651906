"""/v1/messages and /v1/messages/count_tokens, with their replies and events."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from pydantic_core import from_json

from appliance.access.keys import Scope
from appliance.frontend.api.anthropic.blocks import signature_with
from appliance.frontend.api.anthropic.request import MessagesRequest
from appliance.frontend.api.openai.chat import prepare_chat, prompt_tokens
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.context import NamedFrontend
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.outputs.blocks import Block, BlockBuilder
from appliance.frontend.outputs.renderer import NamedEventRenderer
from appliance.frontend.outputs.response import GenerationResponse
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError
from appliance.web.routing import caller_of, needs, new_router

PREFIX = "/v1/messages"
router = new_router(PREFIX)
_FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
_ERROR_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_DELTA_TYPES_AND_KEYS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients want one, and send it back. Nothing checks it.


def error_body(error: ApiError) -> dict[str, Any]:
    """An error's JSON, in Anthropic's shape."""
    kind = _ERROR_TYPES.get(error.status) or error.body()["error"]["type"]
    return {"type": "error", "error": {"type": kind, "message": error.message}}


@router.post("", openapi_extra=needs(Scope.INFERENCE))
async def create_message(
    body: MessagesRequest, request: Request, frontend: NamedFrontend
) -> Response:
    message_id = f"msg_{secrets.token_hex(12)}"
    with rename_error_fields(_FIELD_NAMES):
        chat = await frontend.body_reader.validate(request, ChatRequest, body.as_chat)
        call = await prepare_chat(chat, request, frontend, message_id)
    model = body.model if "model" in body.model_fields_set else call.jobs[0].model
    renderer = _MessageRenderer(message_id, model, body, frontend.service.info.max_request_tokens)
    return GenerationResponse(frontend.service, call, renderer)


@router.post("/count_tokens", openapi_extra=needs(Scope.INFERENCE))
async def count_tokens(
    body: MessagesRequest, request: Request, frontend: NamedFrontend
) -> dict[str, int]:
    frontend.models.choose(caller_of(request), body.model)
    with rename_error_fields(_FIELD_NAMES):
        chat = await frontend.body_reader.validate(request, ChatRequest, body.as_chat)
        prompt = await prompt_tokens(chat, frontend, request)
    return {"input_tokens": len(prompt)}


class _MessageRenderer(NamedEventRenderer):
    """Renders a reply as a message of content blocks, or as that message's events."""

    def __init__(self, message_id: str, model: str, body: MessagesRequest, max_length: int) -> None:
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._builder = BlockBuilder(secrets.token_hex(11), body.wants_reasoning)
        self._omits_reasoning = body.thinking.display == "omitted"
        self._max_tokens = body.max_tokens
        self._max_length = max_length
        self._has_started = False

    def full_reply(self, generation: Generation) -> object:
        (choice,) = generation.choices
        self._builder.catch_up(choice)
        content = [*map(self._content_block, self._builder.blocks)]
        return self._head | {
            "content": content,
            **self._stop_fields(choice),
            "usage": _usage(choice),
        }

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        if not self._has_started:  # Only now is it known how much was cached.
            self._has_started = True
            empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self._head | empty | {"usage": _usage(choice)}
            yield {"type": "message_start", "message": message}
        for event_type, block, text in self._builder.advance(choice):
            index = block.index
            if event_type == "start":
                content = self._content_block(block)
                if block.kind == "reasoning":  # A client may append the signature's delta to it.
                    content["signature"] = ""
                yield {"type": "content_block_start", "index": index, "content_block": content}
            elif event_type == "delta":
                if block.kind == "reasoning" and self._omits_reasoning:
                    continue
                delta_type, key = _DELTA_TYPES_AND_KEYS[block.kind]
                delta = {"type": delta_type, key: text}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            else:
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": self._signature(block)}
                    yield {"type": "content_block_delta", "index": index, "delta": delta}
                yield {"type": "content_block_stop", "index": index}

    def last_events(self, generation: Generation) -> Iterable[object]:
        (choice,) = generation.choices
        yield {"type": "message_delta", "delta": self._stop_fields(choice), "usage": _usage(choice)}
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterable[object]:
        yield error_body(error)

    def _content_block(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._omits_reasoning else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        arguments = {}
        with suppress(ValueError):  # A call that was cut short keeps its complete arguments.
            arguments = from_json(block.text, allow_partial=True, allow_inf_nan=False)
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }

    def _signature(self, block: Block) -> str:
        return signature_with(block.text) if self._omits_reasoning else _SIGNATURE

    def _stop_fields(self, choice: Choice) -> dict[str, Any]:
        if choice.finish_reason is FinishReason.LENGTH:
            is_full = len(choice.request.prompt) + len(choice.tokens) >= self._max_length
            was_clamped = is_full and len(choice.tokens) < (self._max_tokens or 0)
            reason = "model_context_window_exceeded" if was_clamped else "max_tokens"
        elif choice.finish_reason is not FinishReason.STOP:
            reason = "pause_turn"
        elif choice.called_tools:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(choice.matched_stop, str) else "end_turn"
        stop_sequence = choice.matched_stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _usage(choice: Choice) -> dict[str, int]:
    return {
        "input_tokens": len(choice.request.prompt) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.tokens),
    }
