"""A response, whole or as its typed events."""

import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import count
from typing import Any

from appliance.frontend.api.responses.items import Item, output_text, reasoning_text
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.outputs.blocks import Block, BlockBuilder, BlockEvent
from appliance.frontend.outputs.renderer import NamedEventRenderer
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError

Save = Callable[[dict[str, Any]], Awaitable[bool]]  # Says if the response was stored.
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseEvents(NamedEventRenderer):
    def __init__(self, fields: dict[str, Any], save: Save) -> None:
        """`fields` are the id, and what the response repeats of its request."""
        self.fields = fields | {"object": "response", "created_at": int(time.time())}
        self._save = save
        self._blocks = BlockBuilder(secrets.token_hex(11))
        self._numbers = count()
        self._generation: Generation | None = None
        self._concluded_at: int | None = None

    def response(self, status: str = "", error: ApiError | None = None) -> dict[str, Any]:
        """As it stands. Without a `status`, it has that of the generation."""
        generation, usage = self._generation, None
        finish = generation.choices[0].finish_reason if generation else None
        ended = {
            FinishReason.STOP: "completed",
            FinishReason.LENGTH: "incomplete",
            None: "in_progress",
        }
        status = "failed" if error else status or ended.get(finish, "cancelled")
        if generation and status not in ("queued", "in_progress"):
            prompt, output = generation.prompt_tokens, generation.completion_tokens
            usage = {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": generation.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": output,
                "output_tokens_details": {
                    "reasoning_tokens": generation.choices[0].num_reasoning_tokens
                },
                "total_tokens": prompt + output,
            }
        return self.fields | {
            "status": status,
            "completed_at": self._concluded_at if status == "completed" else None,
            "error": {"code": "server_error", "message": error.message} if error else None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [
                self._item(block, finish is FinishReason.STOP) for block in self._blocks.all
            ],
            "usage": usage,
        }

    def opening(self, generation: Generation) -> Iterable[object]:
        first = "queued" if self.fields["background"] else "in_progress"
        yield self._event("created", response=self.response(first))
        if first == "queued":
            yield self._event("queued", response=self.response(first))
        yield self._event("in_progress", response=self.response())
        self._generation = generation

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        for change in self._blocks.advance(choice):
            yield from self._events(
                change, choice.finish_reason is FinishReason.STOP or not choice.finish_reason
            )

    async def conclude(self, generation: Generation) -> None:
        """It is stored before the caller learns of its end, and so can be continued at once."""
        if self._generation is None:
            self._generation = generation
            list(self._blocks.advance(generation.choices[0]))
        self._concluded_at = int(time.time())
        self.fields["store"] = await self._save(self.response(error=generation.error))

    def whole(self, generation: Generation) -> object:
        return self.response()

    def closing(self, generation: Generation) -> Iterable[object]:
        response = self.response()
        kind = "completed" if response["status"] == "completed" else "incomplete"
        yield self._event(kind, response=response)

    def failure(self, error: ApiError) -> Iterable[object]:
        yield self._event("failed", response=self.response(error=error))

    def _events(self, change: BlockEvent, is_whole: bool) -> Iterator[object]:
        what, block, text = change
        place, stream = {"output_index": block.index}, _STREAMS[block.kind]
        inside: dict[str, Any] = place | {"item_id": self._id(block)}
        inside |= {} if block.kind == "call" else {"content_index": 0}
        scores: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        if what == "delta":
            yield self._event(f"{stream}.delta", **inside, **scores, delta=text)
            return
        item = self._item(block, is_whole)
        if what == "start":
            empty: Item = (
                item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
            )
            yield self._event("output_item.added", **place, item=empty)
        elif block.kind == "call":
            yield self._event(f"{stream}.done", **inside, name=block.name, arguments=block.text)
        else:
            yield self._event(f"{stream}.done", **inside, **scores, text=block.text)
        if block.kind != "call":
            kind = "content_part.added" if what == "start" else "content_part.done"
            yield self._event(kind, **inside, part=item["content"][0])
        if what == "stop":
            yield self._event("output_item.done", **place, item=item)

    def _item(self, block: Block, is_last_whole: bool) -> Item:
        is_whole = is_last_whole or block is not self._blocks.all[-1]
        head = {"id": self._id(block), "status": "completed" if is_whole else "incomplete"}
        if block.kind == "reasoning":
            return head | {
                "type": "reasoning",
                "summary": [],
                "content": [reasoning_text(block.text)],
            }
        if block.kind == "text":
            return head | {
                "type": "message",
                "role": "assistant",
                "content": [output_text(block.text)],
            }
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return head | {"type": "function_call", **call}

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    @staticmethod
    def _id(block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{block.id}"
