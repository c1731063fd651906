"""The body of /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from appliance.frontend.api.openai.chat_request import Effort
from appliance.frontend.api.responses.items import Input, Item, as_messages
from appliance.frontend.api.translation import TranslatedRequest
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, TokenCount
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.web.errors import invalid
from appliance.web.fields import Metadata


def _only_functions(tool: object) -> object:
    kind = tool.get("type", "function") if isinstance(tool, dict) else "function"
    if kind != "function":
        raise ValueError(f"the tool type {str(kind)[:40]} is not supported: only function is")
    return tool


class Function(Body):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Text(Body):
    """The format of the answer."""

    format: dict[str, Any] = {"type": "text"}
    verbosity: Literal["low", "medium", "high"] | None = None  # Repeated, and reported as ignored.

    @field_validator("verbosity")
    @classmethod
    def _report_ignored(cls, verbosity: str, info: ValidationInfo) -> str:
        if info.context:
            info.context.ignored.add("text.verbosity")
        return verbosity


class Reasoning(Body):
    """How much the model reasons before it answers."""

    effort: Effort | None = None


class ResponsesRequest(TranslatedRequest):
    """The body of /v1/responses."""

    unsupported = unsupported_fields(
        "prompt context_management image", base=TranslatedRequest.unsupported
    )

    model: Label = "default"
    input: Input = []
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[
        list[Annotated[Function, BeforeValidator(_only_functions)]],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    ] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    # Reasoning comes in the clear, and so needs no encrypted copy.
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []
    metadata: Metadata = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    stream: bool = False
    background: bool = False

    def as_chat(self, items: list[Item]) -> dict[str, Any]:
        """The fields of the chat request for these items, which include any earlier responses'."""
        if not items:
            raise invalid("input", "Field required")
        called = {item["call_id"] for item in items if item["type"] == "function_call"}
        for item in items:
            if item["type"] == "function_call_output" and item["call_id"] not in called:
                raise invalid("input", f"no function_call has the call_id {item['call_id'][:80]!r}")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            **self.chat_fields,
            **self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls"}),
            "messages": system + as_messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "truncation": self.truncation,
            "tool_choice": self._chat_tool_choice(),
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
        }

    def echoed_fields(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        return self.model_dump(exclude={"input", "include", "stream", "tools"}) | {
            "tools": [{"type": "function", **tool.model_dump()} for tool in self.tools],
        }

    def _chat_tool_choice(self) -> object:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        is_listed = choice.get("type") == "allowed_tools"
        named = choice.get("tools") if is_listed else [choice]
        if not isinstance(named, list) or not all(
            isinstance(tool, dict) and tool.get("type") == "function" for tool in named
        ):
            raise invalid("tool_choice", "only tools of the type function are supported")
        tools = [{"function": {"name": tool.get("name")}} for tool in named]
        allowed = {"mode": choice.get("mode"), "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed} if is_listed else tools[0]
