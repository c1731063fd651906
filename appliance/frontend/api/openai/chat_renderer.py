"""The reply of /v1/chat/completions, in full or as chunks."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.common import Envelope
from appliance.frontend.api.openai.custom_tools import custom_input
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.outputs.parsers.parts import ParsedMessage, Part, merged
from appliance.frontend.outputs.renderer import Renderer, StreamCursor
from appliance.protocol.output import FinishReason

_CHUNK = "chat.completion.chunk"
_NO_TOKENS = slice(0)


@dataclass(slots=True)
class _Progress:
    """How much of one choice has been streamed."""

    cursor: StreamCursor = field(default_factory=StreamCursor)
    num_parts: int = 0
    num_calls: int = 0
    custom_arguments: list[str] | None = None  # Of a custom tool's call that has not ended.


class ChatRenderer(Renderer):
    """Renders choices as an assistant's messages, with their reasoning and tool calls."""

    def __init__(self, body: ChatRequest, envelope: Envelope, prompts: PromptProcessor) -> None:
        self._envelope = envelope
        self._logprobs = body.reply_logprobs(prompts)
        self._echoed_text = body.echoed_text
        self._shows_reasoning = body.shows_reasoning
        self._streams_reasoning = body.stream_reasoning
        self._numbers_calls = prompts.formats("messages").tool_format.numbers_ids
        self._num_earlier_calls = sum(len(message.tool_calls) for message in body.messages)
        self._custom_names = {tool.definition.name for tool in body.tools if tool.type == "custom"}
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)

    def full_reply(self, generation: Generation) -> object:
        return self._completion(generation)

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        progress = self._progress[choice.index]
        new = progress.cursor.advance(choice)
        if new.is_first:
            yield self._chunk(generation, choice, {"role": "assistant", "content": ""})
            if self._echoed_text:
                yield self._chunk(generation, choice, {"content": self._echoed_text})
        if choice.parser:
            deltas = [*self._parsed_deltas(choice, progress)]
        else:
            deltas = [{"content": new.text}] if new.text else []
        token_range = new.token_range
        if not deltas:  # Tokens with no text yet may still have logprobs or ids to send.
            has_ids = self._envelope.returns_token_ids and choice.tokens[token_range]
            if has_ids or choice.logprobs[token_range]:
                deltas = [{"content": ""}]
        for delta in deltas:
            yield self._chunk(generation, choice, delta, token_range)
            token_range = _NO_TOKENS  # The first chunk has them all.
        if choice.finish_reason:
            yield self._chunk(generation, choice, {}, is_last=True)

    def last_events(self, generation: Generation) -> Iterable[object]:
        return self._envelope.usage_chunks(_CHUNK, generation)

    def _completion(self, generation: Generation) -> dict[str, Any]:
        choices = [
            {
                "index": choice.index,
                "message": self._message(choice),
                "logprobs": self._logprobs_of(choice, slice(None)),
                **_finish_fields(choice),
                **self._envelope.trainer_fields(choice, slice(None), is_first=True, is_last=True),
            }
            for choice in generation.choices
        ]
        reply = self._envelope.full_reply("chat.completion", generation, choices)
        reply["prompt_token_ids"] = choices[0].get("prompt_token_ids")
        return reply | self._logprobs.prompt_fields(generation.choices[0])

    def _chunk(
        self,
        generation: Generation,
        choice: Choice,
        delta: dict[str, Any],
        token_range: slice = _NO_TOKENS,
        is_last: bool = False,
    ) -> object:
        is_first = "role" in delta
        entry = {
            "index": choice.index,
            "delta": {"reasoning_content": None} | delta,  # SGLang's clients read it from each.
            "logprobs": self._logprobs_of(choice, token_range) if token_range.stop else None,
            **(
                _finish_fields(choice) if is_last else {"finish_reason": None, "matched_stop": None}
            ),
            **self._envelope.trainer_fields(
                choice, token_range, is_first=is_first, is_last=is_last
            ),
        }
        chunk = self._envelope.chunk(_CHUNK, generation, entry)
        if "prompt_token_ids" in entry:  # vLLM's place for them.
            chunk["prompt_token_ids"] = entry["prompt_token_ids"]
        if is_first and chunk["usage"] and len(generation.choices) == 1:  # It has no token yet.
            chunk["usage"] |= {"completion_tokens": 0, "total_tokens": generation.prompt_tokens}
        return chunk

    def _message(self, choice: Choice) -> dict[str, Any]:
        if choice.parser:
            message = ParsedMessage.from_parts(choice.parts)
        else:
            message = ParsedMessage(text=choice.text)
        calls = [self._tool_call(choice, index, *call) for index, call in enumerate(message.calls)]
        reasoning = message.reasoning if self._shows_reasoning else ""
        return {
            "role": "assistant",
            "content": self._echoed_text + message.text or (None if calls else ""),
            **_reasoning_fields(reasoning or None),
            "tool_calls": calls or None,
        }

    def _parsed_deltas(self, choice: Choice, progress: _Progress) -> Iterator[dict[str, Any]]:
        parts: list[Part] = choice.parts[progress.num_parts :]
        if not (self._streams_reasoning or choice.finish_reason):  # It is held back until it ends.
            while parts and parts[-1].kind == "reasoning":
                parts.pop()
        progress.num_parts += len(parts)
        for kind, text in merged(parts):
            if kind == "arguments" and progress.custom_arguments is not None:
                progress.custom_arguments.append(text)
                continue
            yield from _end_of_custom_call(progress)
            if kind == "call":
                yield {"tool_calls": [self._tool_call(choice, progress.num_calls, text, "")]}
                progress.num_calls += 1
                if text in self._custom_names:
                    progress.custom_arguments = []
            elif kind == "arguments":
                call = {"index": progress.num_calls - 1, "function": {"arguments": text}}
                yield {"tool_calls": [call]}
            elif kind == "text":
                yield {"content": text}
            elif self._shows_reasoning:
                yield _reasoning_fields(text)
        if choice.finish_reason:
            yield from _end_of_custom_call(progress)

    def _call_id(self, choice: Choice, index: int, name: str) -> str:
        if self._numbers_calls:
            return f"functions.{name}:{self._num_earlier_calls + index}"
        return f"call_{secrets.token_hex(12)}"

    def _tool_call(self, choice: Choice, index: int, name: str, arguments: str) -> dict[str, Any]:
        head = {"index": index, "id": self._call_id(choice, index, name)}
        if name in self._custom_names:
            custom = {"name": name, "input": custom_input(arguments)}
            return head | {"type": "custom", "custom": custom}
        return head | {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _logprobs_of(self, choice: Choice, token_range: slice) -> object:
        if not self._logprobs.is_wanted:
            return None
        return self._logprobs.for_chat(choice.tokens[token_range], choice.logprobs[token_range])


def _end_of_custom_call(progress: _Progress) -> Iterator[dict[str, Any]]:
    """The delta with a custom tool's input, which is known only once all of its JSON is."""
    if progress.custom_arguments is not None:
        custom = {"input": custom_input("".join(progress.custom_arguments))}
        progress.custom_arguments = None
        yield {"tool_calls": [{"index": progress.num_calls - 1, "custom": custom}]}


def _reasoning_fields(text: str | None) -> dict[str, Any]:
    return {"reasoning_content": text, "reasoning": text}  # SGLang's name, and vLLM's.


def _finish_fields(choice: Choice) -> dict[str, Any]:
    if choice.finish_reason is FinishReason.STOP and choice.called_tools:
        return {"finish_reason": "tool_calls", "matched_stop": None}
    return {"finish_reason": choice.finish_reason, "matched_stop": choice.matched_stop}
