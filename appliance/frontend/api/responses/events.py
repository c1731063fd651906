"""The reply of /v1/responses: a response object, or its typed events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import count
from typing import Any

from appliance.frontend.api.openai.logprobs import Logprobs
from appliance.frontend.api.responses.items import Item, output_text, reasoning_text
from appliance.frontend.api.responses.logprobs import TextLogprobs
from appliance.frontend.api.responses.tools import OfferedTool
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.outputs.blocks import Block, BlockBuilder
from appliance.frontend.outputs.renderer import (
    MAX_INLINE_VALUES,
    NamedEventRenderer,
    num_reply_values,
)
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError

Save = Callable[[dict[str, Any]], Awaitable[bool]]  # Returns whether the response was stored.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_STATUSES = {None: "in_progress", FinishReason.STOP: "completed", FinishReason.LENGTH: "incomplete"}


class ResponseRenderer(NamedEventRenderer):
    """Renders a reply as a response with an output item for each block, and saves it at its end."""

    def __init__(
        self, fields: dict[str, Any], tools: Iterable[OfferedTool], logprobs: Logprobs, save: Save
    ) -> None:
        """`fields` are the id, and what the response repeats of its request."""
        self.fields = fields | {"object": "response", "created_at": int(time.time())}
        self._save = save
        self._tools = {tool.shown_name: tool for tool in tools}
        # So an item's id tells its response, which is all that an `item_reference` gives.
        self._builder = BlockBuilder(fields["id"].removeprefix("resp_"))
        self._text_logprobs = TextLogprobs(logprobs) if logprobs.is_wanted else None
        self._logprobs: defaultdict[int, list[Item]] = defaultdict(list)  # By the block's index.
        self._sequence_numbers = count()
        self._generation: Generation | None = None
        self._finalized_at: int | None = None

    def response(self, status: str = "", error: ApiError | None = None) -> dict[str, Any]:
        """The response object as it stands. Without a `status`, it has the generation's."""
        generation = self._generation
        finish_reason = generation.choices[0].finish_reason if generation else None
        if error:
            status = "failed"
        elif not status:
            status = _STATUSES.get(finish_reason, "cancelled")
        has_ended = status not in ("queued", "in_progress")
        has_stopped = finish_reason is FinishReason.STOP
        incomplete_details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self.fields | {
            "status": status,
            "completed_at": self._finalized_at if status == "completed" else None,
            "error": {"code": "server_error", "message": error.message} if error else None,
            "incomplete_details": incomplete_details,
            "output": [self._item(block, has_stopped) for block in self._builder.blocks],
            "usage": _usage(generation) if generation and has_ended else None,
        }

    def first_events(self, generation: Generation) -> Iterable[object]:
        status = "queued" if self.fields["background"] else "in_progress"
        yield self._event("created", response=self.response(status))
        if status == "queued":
            yield self._event("queued", response=self.response(status))
        yield self._event("in_progress", response=self.response())
        self._generation = generation

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        is_last_complete = choice.finish_reason in (None, FinishReason.STOP)
        for event_type, block, text in self._builder.advance(choice):
            if event_type == "delta":
                if block.kind == "text":
                    logprobs = self._add_logprobs(choice, block, text)
                    yield self._content_event("delta", block, delta=text, logprobs=logprobs)
                elif not self._is_custom(block):  # Its text is JSON: its input comes at its end.
                    yield self._content_event("delta", block, delta=text)
            elif event_type == "start":
                yield from self._start_events(block, self._item(block, is_last_complete))
            else:
                yield from self._stop_events(block, self._item(block, is_last_complete))

    async def finalize(self, generation: Generation) -> None:
        """Stores the response before its caller sees the end, so it can be continued at once."""
        if self._generation is None:
            (choice,) = generation.choices
            if num_reply_values(choice) > MAX_INLINE_VALUES:
                await asyncio.to_thread(self._catch_up, choice)
            else:
                self._catch_up(choice)
            self._generation = generation
        self._finalized_at = int(time.time())
        self.fields["store"] = await self._save(self.response(error=generation.error))

    def full_reply(self, generation: Generation) -> object:
        return self.response()

    def last_events(self, generation: Generation) -> Iterable[object]:
        response = self.response()
        name = "completed" if response["status"] == "completed" else "incomplete"
        yield self._event(name, response=response)

    def error_events(self, error: ApiError) -> Iterable[object]:
        yield self._event("failed", response=self.response(error=error))

    def _catch_up(self, choice: Choice) -> None:
        """Builds the output of a response that sends no events."""
        for event_type, block, text in self._builder.advance(choice):
            if event_type == "delta" and block.kind == "text":
                self._add_logprobs(choice, block, text)

    def _add_logprobs(self, choice: Choice, block: Block, text: str) -> list[Item]:
        """Adds the logprobs of a block's new text to the block's, and returns them."""
        logprobs = self._text_logprobs.advance(choice, text) if self._text_logprobs else []
        self._logprobs[block.index] += logprobs
        return logprobs

    def _start_events(self, block: Block, item: Item) -> Iterator[object]:
        empty_item = item | {"status": "in_progress"}
        if "content" in item:
            empty_item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=empty_item)
        if block.kind != "call":
            yield self._event("content_part.added", **_location(block), part=item["content"][0])

    def _stop_events(self, block: Block, item: Item) -> Iterator[object]:
        if self._is_custom(block):
            yield self._content_event("delta", block, delta=item["input"])
            yield self._content_event("done", block, input=item["input"])
        elif block.kind == "call":
            yield self._content_event("done", block, name=item["name"], arguments=block.text)
        else:
            (part,) = item["content"]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._content_event("done", block, **fields)
            yield self._event("content_part.done", **_location(block), part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, is_last_complete: bool) -> Item:
        """A block's output item. Only the last block can have been cut short."""
        is_complete = is_last_complete or block is not self._builder.blocks[-1]
        head = {"id": _item_id(block), "status": "completed" if is_complete else "incomplete"}
        if block.kind == "reasoning":
            content = [reasoning_text(block.text)]
            return head | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            content = [output_text(block.text, self._logprobs[block.index])]
            return head | {"type": "message", "role": "assistant", "content": content}
        call = {"type": "function_call", "name": block.name, "arguments": block.text}
        if block.name in self._tools:
            call = self._tools[block.name].call_fields(block.text)
        return head | {"call_id": f"call_{block.id}", **call}

    def _is_custom(self, block: Block) -> bool:
        offered = self._tools.get(block.name) if block.kind == "call" else None
        return offered is not None and offered.tool.type == "custom"

    def _content_event(self, suffix: str, block: Block, **fields: Any) -> dict[str, Any]:
        stem = "custom_tool_call_input" if self._is_custom(block) else _EVENT_NAMES[block.kind]
        return self._event(f"{stem}.{suffix}", **_location(block), **fields)

    def _event(self, event_name: str, **fields: Any) -> dict[str, Any]:
        number = next(self._sequence_numbers)
        return {"type": f"response.{event_name}", "sequence_number": number, **fields}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _location(block: Block) -> dict[str, Any]:
    """The fields by which an event says which content it is about."""
    location = {"output_index": block.index, "item_id": _item_id(block)}
    if block.kind != "call":
        location["content_index"] = 0
    return location


def _usage(generation: Generation) -> dict[str, Any]:
    input_tokens = generation.prompt_tokens
    output_tokens = generation.completion_tokens
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {
            "cached_tokens": generation.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": generation.choices[0].num_reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }
