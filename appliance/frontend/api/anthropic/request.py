"""The body of /v1/messages, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field

from appliance.frontend.api.openai.chat_request import Effort
from appliance.frontend.api.translation import TranslatedRequest
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, ThinkingBudget, TokenCount, as_list
from appliance.web.errors import invalid

_AS_BLOCKS = BeforeValidator(
    lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given,
    json_schema_input_type=str | list[dict[str, Any]],
)


class _Text(Body):
    """A text block."""

    type: Literal["text"]
    text: str


_Texts = Annotated[list[Annotated[_Text, Discriminator("type")]], Field(fail_fast=True), _AS_BLOCKS]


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


def _chat_part(block: _Text | _Image) -> dict[str, Any]:
    if isinstance(block, _Text):
        return block.model_dump()
    return {"type": "image_url", "image_url": block.source.url or block.source.data}


class _Thinking(Body):
    """The reasoning of an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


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
        list[Annotated[_Text | _Image, Discriminator("type")]], Field(fail_fast=True), _AS_BLOCKS
    ] = []
    is_error: bool = False

    def chat_parts(self) -> list[dict[str, Any]]:
        parts = [*map(_chat_part, self.content)]
        if self.is_error:
            text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts.insert(0, {"type": "text", "text": f"Error: {text}"})
        return parts


class Turn(Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Discriminator("type")]],
        Field(fail_fast=True),
        _AS_BLOCKS,
    ]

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
        reasoning = [block.thinking for block in blocks if isinstance(block, _Thinking)]
        message = {
            "role": self.role,
            "shares_turn": bool(results),
            "content": [_chat_part(block) for block in blocks if isinstance(block, _Text | _Image)],
            "reasoning_content": "\n".join(reasoning) or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in blocks
                if isinstance(block, _ToolUse)
            ],
        }
        return [*results, message]


def _only_custom(tool: object) -> object:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind and kind != "custom":
        raise ValueError(f"the tool type {str(kind)[:40]} is not supported: give an input_schema")
    return tool


class Tool(Body):
    """A tool that the model may call."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Body):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    """Whether the model reasons before it answers, and for how many tokens."""

    type: Literal["enabled", "disabled", "adaptive"] = "disabled"
    budget_tokens: ThinkingBudget | None = None


class OutputConfig(Body):
    """The format of the answer, and the reasoning effort."""

    format: dict[str, Any] | None = None
    effort: Effort | None = None


class MessagesRequest(TranslatedRequest):
    """The body of /v1/messages."""

    forwarded = TranslatedRequest.forwarded - {"stop"}  # It is a synonym of `stop_sequences`.

    model: Label = "default"
    messages: Annotated[
        list[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    ]
    system: _Texts = []
    max_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop_sequences: Annotated[list[Any] | None, BeforeValidator(as_list)] = None
    stream: bool = False
    tools: Annotated[
        list[Annotated[Tool, BeforeValidator(_only_custom)]],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    ] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None  # Anthropic's older `output_config.format`.

    @property
    def wants_reasoning(self) -> bool:
        if "thinking" not in self.model_fields_set:
            return bool(self.chat_fields.get("thinking_budget"))
        return self.thinking.type != "disabled"

    def as_chat(self) -> dict[str, Any]:
        """The fields of the chat request that this stands for."""
        messages = [message for turn in self.messages for message in turn.as_messages()]
        if self.system:
            system_text = "\n".join(block.text for block in self.system)
            messages.insert(0, {"role": "system", "content": system_text})
        if messages[-1].get("tool_calls"):
            raise invalid("messages", "the last tool_use has no tool_result after it")
        choice = self.tool_choice
        chat_choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        functions = [
            tool.model_dump(exclude={"input_schema"}) | {"parameters": tool.input_schema}
            for tool in self.tools
        ]
        response_format = self.output_config.format or self.output_format
        if response_format:
            response_format = response_format | {"strict": True}
        return {
            **self.chat_fields,
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "stream"}),
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            "tools": [{"function": function} for function in functions],
            "tool_choice": chat_choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": response_format,
            "reasoning": {
                "enabled": self.wants_reasoning,
                "max_tokens": self.thinking.budget_tokens,
                "effort": self.output_config.effort,
            },
        }
