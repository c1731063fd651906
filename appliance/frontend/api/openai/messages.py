"""The messages of a chat request."""

from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field, ValidationInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import from_json

from appliance.config.media import Modality
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body, ValidationContext
from appliance.frontend.inputs.fields import Label
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.frontend.inputs.media.sources import MediaInput, refuse_media_options
from appliance.frontend.outputs.parsers.tools import CUSTOM_INPUT


def _parts(content: object) -> list[str | MediaInput]:
    if not isinstance(content, str | list):
        raise ValueError("give a string, or a list of parts")
    return [content] if isinstance(content, str) else [*map(_part, content)]


def _part(part: object) -> str | MediaInput:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "input_audio", "input_audio": {"data": str(source)}}:
            return MediaInput("audio", source)
        case {"type": "image_url" | "video_url" | "audio_url" as kind, **rest}:
            given = rest.get(kind)
            refuse_media_options(kind, given)
            url = given.get("url") if isinstance(given, dict) else given
            if isinstance(url, str):
                return MediaInput(cast(Modality, kind.removesuffix("_url")), url)
    raise ValueError(
        'a part is {"type": "text", "text": "..."}, {"type": "image_url", "image_url": '
        '{"url": "..."}}, the same with video_url or audio_url, or an input_audio'
    )


def _decoded(arguments: object, info: ValidationInfo) -> object:
    """A model's arguments may be cut off, or no object at all. Clients still send them back."""
    if not isinstance(arguments, str):
        return arguments
    (info.context or ValidationContext()).budget.charge(arguments.encode())
    with suppress(ValueError):
        value = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
        if isinstance(value, dict):
            return value
    return {"arguments": arguments}


def _as_messages(given: object) -> object:
    return [{"role": "user", "content": given}] if given and isinstance(given, str) else given


class FunctionCall(Body):
    """The tool that an earlier reply called, and its arguments."""

    name: Label
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded, json_schema_input_type=str)] = {}


class ToolCall(Body):
    """A tool call of an earlier reply."""

    id: Label = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class CustomCall(Body):
    """The custom tool that an earlier reply called, and its input."""

    name: Label
    input: str


class CustomToolCall(Body):
    """A call of a custom tool in an earlier reply."""

    id: Label = ""
    type: Literal["custom"]
    custom: CustomCall


def _as_function_call(given: object, info: ValidationInfo) -> object:
    """The call of a custom tool, as that of the function that the model was shown."""
    if not isinstance(given, dict) or given.get("type") != "custom":
        return given
    call = CustomToolCall.model_validate(given, context=info.context)
    function = {"name": call.custom.name, "arguments": {CUSTOM_INPUT: call.custom.input}}
    return {"id": call.id, "function": function}


_AnyToolCall = Annotated[
    ToolCall, BeforeValidator(_as_function_call, json_schema_input_type=ToolCall | CustomToolCall)
]


class Message(Body):
    """One message of the conversation."""

    unsupported = unsupported_fields("function_call audio tools")
    synonyms = (("reasoning_content", "reasoning"),)

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: Annotated[
        list[Any], BeforeValidator(_parts, json_schema_input_type=str | list[dict[str, Any]])
    ] = []  # Of strings and `MediaInput`s.
    name: Label | None = None
    tool_calls: Annotated[
        list[_AnyToolCall],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    ] = []
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    # Another API sent it in one turn with the tool results before it.
    shares_turn: SkipJsonSchema[bool] = Field(default=False, exclude=True)

    def text(self, media_marker: Callable[[Modality], str] = lambda modality: "") -> str:
        """The content as one string, with a marker for each media item."""
        return "".join(
            "\n".join(parts) if is_text else "".join(media_marker(part.modality) for part in parts)
            for is_text, parts in groupby(self.content, lambda part: isinstance(part, str))
        )

    def for_template(self, media_marker: Callable[[Modality], str]) -> dict[str, Any]:
        """The message as templates take it, without unset keys, whose presence they test for."""
        left_out = {"content"} if self.tool_calls else {"content", "tool_calls"}
        fields = self.model_dump(exclude_none=True, exclude=left_out)
        if self.reasoning_content is not None:  # `transformers` adds the third name, `thinking`.
            fields["reasoning"] = self.reasoning_content
        return {"role": self.role, "content": self.text(media_marker)} | fields


Messages = Annotated[
    list[Message],
    Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_as_messages, json_schema_input_type=str | list[Message]),
]
