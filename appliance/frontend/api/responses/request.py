"""The body of /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from appliance.frontend.api.responses.items import (
    CALL_TYPES,
    CONFIGURATION,
    OUTPUT_TYPES,
    Input,
    Item,
    ReasoningOptions,
    Reference,
)
from appliance.frontend.api.responses.messages import as_messages
from appliance.frontend.api.responses.tools import OfferedTool, Tools, shown_name
from appliance.frontend.api.translation import TranslatedRequest
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, TokenCount, TopCount
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.web.errors import invalid
from appliance.web.fields import Metadata

_Includable = Literal[
    "message.output_text.logprobs",
    "message.input_image.image_url",  # It is always included.
    "reasoning.encrypted_content",  # Reasoning comes in the clear.
    # These are about hosted tools, which never run.
    "computer_call_output.output.image_url",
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
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[_Includable], Field(fail_fast=True)] = []
    top_logprobs: TopCount = 0
    metadata: Metadata = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    stream: bool = False
    background: bool = False

    @property
    def referenced_ids(self) -> list[str]:
        return [item.id for item in self.input if isinstance(item, Reference)]

    def as_chat(self, items: list[Item], tools: list[OfferedTool]) -> dict[str, Any]:
        """The fields of the chat request for these items, which include any earlier responses'."""
        if not items:
            raise invalid("input", "Field required")
        called = {item["call_id"] for item in items if item["type"] in CALL_TYPES}
        for item in items:
            if item["type"] in OUTPUT_TYPES and item["call_id"] not in called:
                raise invalid("input", f"no function_call has the call_id {item['call_id'][:80]!r}")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        updates = [item["reasoning"]["effort"] for item in items if item["type"] == CONFIGURATION]
        return {
            **self.chat_fields,
            **self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls"}),
            "messages": system + as_messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat_tool() for tool in tools],
            "truncation": self.truncation,
            "tool_choice": self._chat_tool_choice(),
            "response_format": self.text.format,
            "reasoning_effort": next(filter(None, reversed(updates)), self.reasoning.effort),
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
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
        if not isinstance(named, list) or not all(isinstance(tool, dict) for tool in named):
            raise invalid("tool_choice", "`tools` must be a list of objects")
        tools = [
            {"function": {"name": shown_name(tool.get("name"), tool.get("namespace"))}}
            for tool in named
            if tool.get("type") in ("function", "custom")
        ]
        if not tools:
            if is_listed and choice.get("mode") == "auto":
                return "none"
            raise invalid("tool_choice", "only a function or a custom tool can be demanded")
        allowed = {"mode": choice.get("mode"), "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed} if is_listed else tools[0]
