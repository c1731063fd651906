"""A Messages request's turns and content blocks, and the chat messages that they stand for."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, ValidationInfo

from appliance.frontend.api.anthropic.tools import ToolChange
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label

_CARRIES_TEXT = "text:"  # Begins a signature that holds the reasoning of an omitted block.
# A conversation that began on Anthropic's servers has these, from the tools that run there.
_SERVER_BLOCKS = (
    "server_tool_use web_search_tool_result web_fetch_tool_result advisor_tool_result "
    "code_execution_tool_result bash_code_execution_tool_result tool_search_tool_result "
    "text_editor_code_execution_tool_result mcp_tool_use mcp_tool_result mcp_tool_listing fallback"
)
_SERVER_TYPES = frozenset(_SERVER_BLOCKS.split())
_AS_BLOCKS = BeforeValidator(
    lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given,
    json_schema_input_type=str | list[dict[str, Any]],
)


class _Text(Body):
    """A text block."""

    type: Literal["text"]
    text: str

    def chat_parts(self) -> list[dict[str, Any]]:
        return [_text_part(self.text)]


Texts = Annotated[list[Annotated[_Text, Discriminator("type")]], Field(fail_fast=True), _AS_BLOCKS]


class _Source(Body):
    """Where an image's bytes are."""

    hints = frozenset(["media_type"])  # The bytes themselves say it.

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class _Image(Body):
    """An image block."""

    type: Literal["image"]
    source: _Source

    def chat_parts(self) -> list[dict[str, Any]]:
        return [{"type": "image_url", "image_url": self.source.url or self.source.data}]


def _only_text_sources(source: object) -> object:
    if isinstance(source, dict) and source.get("type") not in ("text", "content"):
        raise ValueError("a PDF or a file is not supported: send the document's text")
    return source


class _DocumentSource(Body):
    """A document's plain text, or its blocks."""

    hints = frozenset(["media_type"])

    type: Literal["text", "content"]
    data: str = ""
    content: Annotated[
        list[Annotated[_Text | _Image, Discriminator("type")]], Field(fail_fast=True), _AS_BLOCKS
    ] = []


class _Document(Body):
    """A document block. The model is not made to cite it."""

    type: Literal["document"]
    source: Annotated[_DocumentSource, BeforeValidator(_only_text_sources)]
    title: str = ""
    context: str = ""

    def chat_parts(self) -> list[dict[str, Any]]:
        texts = [_text_part(text) for text in (self.title, self.context, self.source.data) if text]
        inner = [part for block in self.source.content for part in block.chat_parts()]
        return [_text_part("<document>"), *texts, *inner, _text_part("</document>")]


class _SearchResult(Body):
    """A passage that the caller has retrieved."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    def chat_parts(self) -> list[dict[str, Any]]:
        texts = self.title, self.source, *(block.text for block in self.content)
        return [*map(_text_part, ("<search_result>", *texts, "</search_result>"))]


class _ToolReference(Body):
    """A tool that a search has found. The model is shown all tools from the start."""

    type: Literal["tool_reference"]
    tool_name: Label

    def chat_parts(self) -> list[dict[str, Any]]:
        return [_text_part(f"The tool {self.tool_name} can be called.")]


class _Compaction(Body):
    """Another server's summary of the conversation so far."""

    type: Literal["compaction"]
    content: str = ""

    def chat_parts(self) -> list[dict[str, Any]]:
        return [_text_part(self.content)] if self.content else []


_Content = _Text | _Image | _Document | _SearchResult | _ToolReference
_TurnContent = _Content | _Compaction | ToolChange


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def signature_with(reasoning: str) -> str:
    """A signature from which the reasoning comes back, though its block showed none."""
    return _CARRIES_TEXT + b64encode(reasoning.encode()).decode()


class _Thinking(Body):
    """The reasoning of an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if not self.thinking and self.signature.startswith(_CARRIES_TEXT):
            with suppress(ValueError):  # Then it is not ours.
                return b64decode(self.signature.removeprefix(_CARRIES_TEXT)).decode()
        return self.thinking


class _ToolUse(Body):
    """A tool call of an earlier reply."""

    type: Literal["tool_use"]
    id: Label
    name: Label
    input: dict[str, Any]


class _ToolResult(Body):
    """What a tool call returned."""

    type: Literal["tool_result"]
    tool_use_id: Label
    content: Annotated[
        list[Annotated[_Content, Discriminator("type")]], Field(fail_fast=True), _AS_BLOCKS
    ] = []
    is_error: bool = False

    def chat_parts(self) -> list[dict[str, Any]]:
        parts = [part for block in self.content for part in block.chat_parts()]
        if self.is_error:
            text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts.insert(0, {"type": "text", "text": f"Error: {text}"})
        return parts


def _without_server_blocks(blocks: object, info: ValidationInfo) -> object:
    """The text after such a block tells what came of it."""
    if not isinstance(blocks, list):
        return blocks
    kept = []
    for block in blocks:
        kind = str(block.get("type")) if isinstance(block, dict) else ""
        if kind not in _SERVER_TYPES:
            kept.append(block)
        elif info.context:
            info.context.ignored.add(f"content.{kind}")
    return kept


class Turn(Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_TurnContent | _Thinking | _ToolUse | _ToolResult, Discriminator("type")]],
        Field(fail_fast=True),
        BeforeValidator(_without_server_blocks),
        _AS_BLOCKS,
    ]
    clear_at: Literal["next_user_message", "never"] = "never"  # Of a system message.

    @classmethod
    def _arrange(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A system message may have only settings."""
        return {"content": []} | fields if fields.get("role") == "system" else fields

    def as_messages(self) -> list[dict[str, Any]]:
        """A chat message for each tool result, and then one for any other blocks."""
        blocks = self.content
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.chat_parts()}
            for block in blocks
            if isinstance(block, _ToolResult)
        ]
        if results and len(results) == len(blocks):
            return results
        reasoning = [block.text for block in blocks if isinstance(block, _Thinking)]
        message = {
            "role": self.role,
            "shares_turn": bool(results),
            "content": [
                part
                for block in blocks
                if isinstance(block, _TurnContent)
                for part in block.chat_parts()
            ],
            "reasoning_content": "\n".join(reasoning) or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in blocks
                if isinstance(block, _ToolUse)
            ],
        }
        return [*results, message]
