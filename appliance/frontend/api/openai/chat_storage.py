"""Stores the completion of a chat request that has `store: true`."""

import asyncio
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import Request
from msgspec import Raw
from msgspec.json import encode

from appliance.frontend.api.openai.chat_renderer import ChatRenderer
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.common import Envelope
from appliance.frontend.api.responses.store import ITEM_BYTES
from appliance.frontend.context import FrontendContext
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.thread_pools import JSON_BYTES_PER_COST
from appliance.frontend.outputs.renderer import MAX_INLINE_VALUES, num_reply_values
from appliance.protocol.responses import COMPLETION, ResponseState, SavedResponse
from appliance.web.bodies import parse_body
from appliance.web.errors import ApiError, invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of

# A stored completion repeats those of these that its request has.
_REPEATED_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *(
        "seed",
        "temperature",
        "top_p",
        "frequency_penalty",
        "presence_penalty",
        "chat_template_kwargs",
    ),
)


class StoredInput(NamedTuple):
    """What is stored of a request, as its caller sent it."""

    messages: Raw
    fields: dict[str, Any]


def new_completion_id() -> str:
    """A caller chooses `rid` and the request's id, so neither can name what is stored."""
    return f"chatcmpl-{secrets.token_hex(16)}"


async def reserve_input(
    body: ChatRequest, request: Request, frontend: FrontendContext
) -> StoredInput:
    """Reserves storage for a request, and returns what to store. Raises 413 if there is no room."""
    if body.input_ids is not None:
        raise invalid("store", "a stored completion needs `messages`, and not `input_ids`")
    raw = await request.body()
    await frontend.responses.reserve(request, len(raw) + ITEM_BYTES * len(body.messages))

    def read() -> StoredInput:
        sent = parse_body(raw)  # Validation has rewritten the messages for the chat template.
        messages = sent.get("messages")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        fields: dict[str, Any] = {
            name: Raw(encode(sent[name])) for name in _REPEATED_FIELDS if name in sent
        }
        if body.continue_final_message:  # An export joins the reply to the last message.
            fields |= {"continue_final_message": True, "echo": body.echo}
        described = {
            "request_id": exchange_of(request.scope).id,
            "input_user": sent.get("user"),
            "metadata": body.metadata or {},
        }
        return StoredInput(Raw(encode(messages)), fields | described)

    return await frontend.preprocessing.run(request, len(raw) // JSON_BYTES_PER_COST, read)


class StoringChatRenderer(ChatRenderer):
    """A chat's renderer that stores the completion before the caller sees its end."""

    def __init__(
        self,
        body: ChatRequest,
        envelope: Envelope,
        stored_input: StoredInput,
        request: Request,
        frontend: FrontendContext,
    ) -> None:
        super().__init__(body, envelope, frontend.prompts)
        self._input = stored_input
        self._request = request
        self._store = frontend.responses
        self._call_ids: dict[tuple[int, int], str] = {}
        self._num_unfinished = body.n
        self._last_chunks: list[dict[str, Any]] = []
        self._reply: dict[str, Any] = {}
        self._is_stored = False

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        """Holds back the last `finish_reason`, at which a client may stop reading."""
        chunks: list[Any] = [*super().events(generation, choice)]
        if choice.finish_reason:
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self._last_chunks.append(chunks.pop())
        return chunks

    async def finalize(self, generation: Generation) -> None:
        if not generation.error:
            await asyncio.shield(self._save(generation))  # It has been charged, whoever leaves.

    def full_reply(self, generation: Generation) -> object:
        return self._reply | {"metadata": self._input.fields["metadata"], "store": self._is_stored}

    def last_events(self, generation: Generation) -> Iterable[object]:
        return [*self._held_back(), *super().last_events(generation)]

    def error_events(self, error: ApiError) -> Iterable[object]:
        return [*self._held_back(), *super().error_events(error)]

    def _held_back(self) -> list[object]:
        return [chunk | {"store": self._is_stored} for chunk in self._last_chunks]

    def _call_id(self, choice: Choice, index: int, name: str) -> str:
        """The same id in the stream as in what is stored."""
        new_id = super()._call_id(choice, index, name)
        return self._call_ids.setdefault((choice.index, index), new_id)

    async def _save(self, generation: Generation) -> None:
        def render() -> SavedResponse:
            self._reply = self._completion(generation)
            completion = encode(self._reply | self._input.fields | {"store": True})
            return SavedResponse(
                id=self._envelope.id,
                tenant=caller_of(self._request).tenant,
                state=ResponseState("completed", Raw(completion), self._input.messages),
                is_first=True,
                kind=COMPLETION,
                created_at=self._envelope.created_at,
            )

        is_large = sum(map(num_reply_values, generation.choices)) > MAX_INLINE_VALUES
        saved = await asyncio.to_thread(render) if is_large else render()
        self._is_stored = await self._store.finish(self._request, saved, spool_first=False)
