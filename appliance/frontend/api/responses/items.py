"""The items of a conversation, and the chat messages that they stand for."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from msgspec.json import encode
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from appliance.frontend.api.responses.tools import CUSTOM_INPUT, shown_name
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label

Item = dict[str, Any]
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_ID_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "reasoning": "rs",
}
CALL_TYPES = "function_call", "custom_tool_call"
OUTPUT_TYPES = "function_call_output", "custom_tool_call_output"
REFERENCE = "item_reference"


def _texts(content: object) -> list[Any]:
    """The text of each part of a content that may hold only text."""
    if not isinstance(content, list):
        return [content]
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS:
            raise ValueError(f"parts of type {str(kind)[:40]} are not supported: send text")
    return [part.get("text", part.get("refusal")) for part in content]


_Texts = Annotated[
    list[str],
    Field(fail_fast=True),
    BeforeValidator(_texts, json_schema_input_type=str | list[dict[str, Any]]),
]


class _Image(Body):
    """An image in a message."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _content(content: object) -> object:
    """A message's parts, with each text part reduced to its string."""
    if not isinstance(content, list):
        return [content]
    return [part if _item_type(part) == "input_image" else _texts([part])[0] for part in content]


_Parts = Annotated[
    list[
        Annotated[
            Annotated[str, Tag("text")] | Annotated[_Image, Tag("input_image")],
            Discriminator(lambda part: "input_image" if isinstance(part, dict) else "text"),
        ]
    ],
    Field(fail_fast=True),
    BeforeValidator(_content, json_schema_input_type=str | list[dict[str, Any]]),
]


class _Message(Body):
    """A message of any role."""

    id: Label = ""
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if self.role == "assistant" and not all(isinstance(part, str) for part in self.content):
            raise ValueError("an assistant's message has no input_image")
        return self

    def item(self) -> Item:
        is_output = self.role == "assistant"
        parts = [output_text(str(p)) if is_output else _input_part(p) for p in self.content]
        return _item("message", self.id, role=self.role, content=parts)


def _input_part(part: str | _Image) -> Item:
    return {"type": "input_text", "text": part} if isinstance(part, str) else part.model_dump()


class _Call(Body):
    """A tool call of an earlier response."""

    id: Label = ""
    call_id: Label
    name: Label
    namespace: Label | None = None
    status: Literal["completed", "in_progress", "incomplete"] = "completed"


class _FunctionCall(_Call):
    """The call of a function."""

    arguments: str

    def item(self) -> Item:
        return _item("function_call", self.id, **self.model_dump(exclude={"id"}, exclude_none=True))


class _CustomCall(_Call):
    """The call of a custom tool."""

    input: str

    def item(self) -> Item:
        fields = self.model_dump(exclude={"id"}, exclude_none=True)
        return _item("custom_tool_call", self.id, **fields)


class _Output(Body):
    """What a tool call returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    id: Label = ""
    call_id: Label
    output: _Parts

    def item(self) -> Item:
        texts = [part for part in self.output if isinstance(part, str)]
        is_text = len(texts) == len(self.output)
        output = "\n".join(texts) if is_text else [*map(_input_part, self.output)]
        return _item(self.type, self.id, call_id=self.call_id, output=output)


class Reference(Body):
    """An output item of a stored response, by its id."""

    id: Label

    def item(self) -> Item:
        return {"type": REFERENCE, "id": self.id}


class _Reasoning(Body):
    """The reasoning of an earlier response."""

    id: Label = ""
    content: _Texts = []

    def item(self) -> Item:
        return _item("reasoning", self.id, summary=[], content=[*map(reasoning_text, self.content)])


def _item_type(item: object) -> str:
    if not isinstance(item, dict):
        return "message"
    is_bare_id = "id" in item and "role" not in item
    return str(item.get("type") or (REFERENCE if is_bare_id else "message"))[:40]


def _supported(item: object) -> object:
    kind = _item_type(item)
    if kind not in (*_ID_PREFIXES, REFERENCE):
        raise ValueError(f"items of type {kind} are not supported")
    return item


Input = Annotated[
    list[
        Annotated[
            Annotated[_Message, Tag("message")]
            | Annotated[_FunctionCall, Tag("function_call")]
            | Annotated[_CustomCall, Tag("custom_tool_call")]
            | Annotated[_Output, Tag("custom_tool_call_output")]
            | Annotated[Reference, Tag(REFERENCE)]
            | Annotated[_Output, Tag("function_call_output")]
            | Annotated[_Reasoning, Tag("reasoning")],
            Discriminator(_item_type),
            BeforeValidator(_supported),
        ]
    ],
    Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(
        lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
        json_schema_input_type=str | list[dict[str, Any]],
    ),
]


def output_text(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_text(text: str) -> Item:
    return {"type": "reasoning_text", "text": text}


def with_ids(items: list[Item]) -> list[Item]:
    """The items, where each that came without an id has one from its position and content.

    A history that a client sends again thus gets the same ids, and is stored once.
    """
    named = []
    for position, item in enumerate(items):
        if not item["id"]:
            digest = hashlib.sha256(encode([position, item])).hexdigest()
            item = item | {"id": f"{_ID_PREFIXES[item['type']]}_{digest[:24]}"}
        named.append(item)
    return named


def as_messages(items: list[Item]) -> list[dict[str, Any]]:
    """The chat messages for items. An assistant's reasoning, text and calls become one message."""
    messages = []
    for is_assistants, group in groupby(_without_cut_calls(items), _is_assistants):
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


def _item(kind: str, given_id: str, **fields: Any) -> Item:
    return {"type": kind, "id": given_id, "status": "completed", **fields}
