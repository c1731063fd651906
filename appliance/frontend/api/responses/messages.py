"""The chat messages that a conversation's items stand for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from appliance.frontend.api.responses.items import CALL_TYPES, CONFIGURATION, OUTPUT_TYPES, Item
from appliance.frontend.api.responses.tools import ADDITIONAL_TOOLS, shown_name
from appliance.frontend.outputs.parsers.tools import CUSTOM_INPUT


def as_messages(items: list[Item]) -> list[dict[str, Any]]:
    """The chat messages for items. An assistant's reasoning, text and calls become one message."""
    messages = []
    shown = [item for item in items if item["type"] not in (ADDITIONAL_TOOLS, CONFIGURATION)]
    for is_assistants, group in groupby(_without_cut_calls(shown), _is_assistants):
        if is_assistants:
            messages.append(_assistant_message([*group]))
        else:
            messages += map(_other_message, group)
    return messages


def _without_cut_calls(items: list[Item]) -> Iterator[Item]:
    """Drops each call that was cut short; or only its arguments, if it has an output."""
    answered = {item["call_id"] for item in items if item["type"] in OUTPUT_TYPES}
    for item in items:
        if item["type"] not in CALL_TYPES or item["status"] == "completed":
            yield item
        elif item["call_id"] in answered:
            yield item | {"arguments": "{}"}


def _is_assistants(item: Item) -> bool:
    role: str = item.get("role", "assistant")
    return role == "assistant" and item["type"] not in OUTPUT_TYPES


def _assistant_message(items: list[Item]) -> dict[str, Any]:
    calls = []
    texts: dict[str, list[str]] = {}  # By the message's field.
    for item in items:
        if item["type"] in CALL_TYPES:
            arguments = {CUSTOM_INPUT: item["input"]} if "input" in item else item["arguments"]
            name = shown_name(item["name"], item.get("namespace"))
            function = {"name": name, "arguments": arguments}
            calls.append({"id": item["call_id"], "function": function})
        elif text := "\n".join(part["text"] for part in item.get("content", [])):
            field = "content" if item["type"] == "message" else "reasoning_content"
            texts.setdefault(field, []).append(text)
    joined = {field: "\n".join(pieces) for field, pieces in texts.items()}
    return {"role": "assistant", "content": "", "tool_calls": calls} | joined


def _other_message(item: Item) -> dict[str, Any]:
    if item["type"] in OUTPUT_TYPES:
        output = item["output"]
        content = output if isinstance(output, str) else [*map(_chat_part, output)]
        return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
    return {"role": item["role"], "content": [*map(_chat_part, item["content"])]}


def _chat_part(part: Item) -> dict[str, Any]:
    return part | {"type": "image_url" if part["type"] == "input_image" else "text"}
