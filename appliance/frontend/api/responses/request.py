"""The body of /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from appliance.frontend.api.responses.items import (
    CALL_TYPES,
    OUTPUT_TYPES,
    Input,
    Item,
    Reference,
    as_messages,
)
from appliance.frontend.api.responses.tools import Tools, offered_tools, shown_name
from appliance.frontend.api.translation import TranslatedRequest
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, TokenCount
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.frontend.inputs.template_traits import Effort
from appliance.web.errors import invalid
from appliance.web.fields import Metadata

# Reasoning comes in the clear, and the others are about hosted tools, which never run.
_NothingToInclude = Literal[
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "code_interpreter_call.outputs",
]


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
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[_NothingToInclude], Field(fail_fast=True)] = []
    metadata: Metadata = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    stream: bool = False
    background: bool = False

    @property
    def referenced_ids(self) -> list[str]:
        return [item.id for item in self.input if isinstance(item, Reference)]

    def as_chat(self, items: list[Item]) -> dict[str, Any]:
        """The fields of the chat request for these items, which include any earlier responses'."""
        if not items:
            raise invalid("input", "Field required")
        called = {item["call_id"] for item in items if item["type"] in CALL_TYPES}
        for item in items:
            if item["type"] in OUTPUT_TYPES and item["call_id"] not in called:
                raise invalid("input", f"no function_call has the call_id {item['call_id'][:80]!r}")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            **self.chat_fields,
            **self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls"}),
            "messages": system + as_messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.as_function()} for tool in offered_tools(self.tools)],
            "truncation": self.truncation,
            "tool_choice": self._chat_tool_choice(),
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
        }

    def echoed_fields(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        return self.model_dump(exclude={"input", "include", "stream"})

    def _chat_tool_choice(self) -> object:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        is_listed = choice.get("type") == "allowed_tools"
        named = choice.get("tools") if is_listed else [choice]
        if not isinstance(named, list) or not all(
            isinstance(tool, dict) and tool.get("type") in ("function", "custom") for tool in named
        ):
            raise invalid("tool_choice", "only a function or a custom tool can be demanded")
        tools = [
            {"function": {"name": shown_name(tool.get("name"), tool.get("namespace"))}}
            for tool in named
        ]
        allowed = {"mode": choice.get("mode"), "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed} if is_listed else tools[0]
