"""Writes stored chat completions as JSON Lines, in the chat format that trainers read."""

from typing import Any

from msgspec.json import decode

from admin.responses.listing import CompletionPage
from appliance.protocol.responses import ResponseState
from appliance.web.jsonl import encode_on_one_line


def export_lines(page: CompletionPage) -> bytes:
    return b"".join(encode_on_one_line(_example(one)) + b"\n" for one in page.completions.values())


def _example(state: ResponseState) -> dict[str, Any]:
    """A completion with `messages`: those of its request, and then its first choice's."""
    completion = decode(state.response)
    messages = decode(state.items)
    reply = _as_request_message(completion["choices"][0]["message"])
    if completion.get("continue_final_message"):
        begun = messages.pop()
        if not completion.get("echo"):
            reply["content"] = _text(begun.get("content")) + (reply["content"] or "")
        reply = begun | reply
    return {"messages": [*messages, reply], **completion}


def _as_request_message(message: dict[str, Any]) -> dict[str, Any]:
    """A reply without its empty fields, and those that only a reply has."""
    kept = {"role": message["role"], "content": message["content"]}
    if message["reasoning_content"]:
        kept["reasoning_content"] = message["reasoning_content"]
    if message["tool_calls"]:
        kept["tool_calls"] = [
            {name: value for name, value in call.items() if name != "index"}
            for call in message["tool_calls"]
        ]
    return kept


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part["type"] == "text")
    return content or ""
