"""The items of a conversation, as a request gives them and as they are stored."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from msgspec.json import encode
from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, model_validator

from appliance.frontend.api.responses.built_in_items import HOSTED_TYPES, as_plain_item
from appliance.frontend.api.responses.tools import ADDITIONAL_TOOLS, Tools
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.frontend.inputs.template_traits import Effort

Item = dict[str, Any]
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
CONFIGURATION = "configuration_update"
_ID_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "reasoning": "rs",
    ADDITIONAL_TOOLS: "at",
    CONFIGURATION: "cu",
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
    summary: _Texts = []  # Some clients keep the reasoning only here.

    def item(self) -> Item:
        content = [*map(reasoning_text, self.content or self.summary)]
        return _item("reasoning", self.id, summary=[], content=content)


class _AdditionalTools(Body):
    """Tools that are offered beside the request's own."""

    id: Label = ""
    role: Literal["developer"] = "developer"
    tools: Tools

    def item(self) -> Item:
        return {"type": ADDITIONAL_TOOLS, **self.model_dump()}


class ReasoningOptions(Body):
    """How much the model reasons before it answers."""

    effort: Effort | None = None


class _Configuration(Body):
    """A change of the reasoning effort, for all later responses."""

    unsupported = unsupported_fields("text tools")

    id: Label = ""
    reasoning: ReasoningOptions = ReasoningOptions()

    def item(self) -> Item:
        return {"type": CONFIGURATION, **self.model_dump()}


def _item_type(item: object) -> str:
    if not isinstance(item, dict):
        return "message"
    is_bare_id = "id" in item and "role" not in item
    return str(item.get("type") or (REFERENCE if is_bare_id else "message"))[:40]


def _supported(item: object) -> object:
    if isinstance(item, dict):
        item = as_plain_item(_item_type(item), item)
    kind = _item_type(item)
    if kind not in (*_ID_PREFIXES, REFERENCE):
        raise ValueError(f"items of type {kind} are not supported")
    return item


def _as_items(given: object, info: ValidationInfo) -> object:
    """A string as one message, or a list without the items of hosted tools."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or len(given) > limits.MAX_MESSAGES:
        return given
    kept = []
    for item in given:
        if _item_type(item) not in HOSTED_TYPES:
            kept.append(item)
        elif info.context:
            info.context.ignored.add(f"input.{_item_type(item)}")
    return kept


Input = Annotated[
    list[
        Annotated[
            Annotated[_Message, Tag("message")]
            | Annotated[_FunctionCall, Tag("function_call")]
            | Annotated[_CustomCall, Tag("custom_tool_call")]
            | Annotated[_Output, Tag("custom_tool_call_output")]
            | Annotated[Reference, Tag(REFERENCE)]
            | Annotated[_Output, Tag("function_call_output")]
            | Annotated[_AdditionalTools, Tag(ADDITIONAL_TOOLS)]
            | Annotated[_Configuration, Tag(CONFIGURATION)]
            | Annotated[_Reasoning, Tag("reasoning")],
            Discriminator(_item_type),
            BeforeValidator(_supported),
        ]
    ],
    Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[dict[str, Any]]),
]


def output_text(text: str, logprobs: Iterable[object] = ()) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*logprobs]}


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


def _item(kind: str, given_id: str, **fields: Any) -> Item:
    return {"type": kind, "id": given_id, "status": "completed", **fields}
