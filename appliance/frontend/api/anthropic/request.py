"""The body of /v1/messages, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from appliance.frontend.api.anthropic.blocks import Texts, Turn
from appliance.frontend.api.anthropic.tools import ToolChange, Tools
from appliance.frontend.api.translation import TranslatedRequest
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label, ThinkingBudget, TokenCount, as_list
from appliance.frontend.inputs.template_traits import Effort
from appliance.web.errors import invalid

_BILLING_HEADER = "x-anthropic-billing-header:"


class ToolChoice(Body):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    """Whether the model reasons before it answers, and for how many tokens."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    # No summary, update or title is made: reasoning that is shown comes whole.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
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
    system: Texts = []
    max_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop_sequences: Annotated[list[Any] | None, BeforeValidator(as_list)] = None
    stream: bool = False
    tools: Tools = []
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
        messages = [message for turn in self._shown_turns() for message in turn.as_messages()]
        system = [block.text for block in self.system]
        if system and system[0].startswith(_BILLING_HEADER):  # It would defeat the prefix cache.
            rest = system.pop(0).partition("\n")[2]
            system = [rest, *system] if rest else system
        if system:
            messages.insert(0, {"role": "system", "content": "\n".join(system)})
        if not messages:
            raise invalid("messages", "none of them has content")
        if messages[-1].get("tool_calls"):
            raise invalid("messages", "the last tool_use has no tool_result after it")
        response_format = self.output_config.format or self.output_format
        if response_format:
            response_format = response_format | {"strict": True}
        return {
            **self.chat_fields,
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "stream"}),
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            **self._tool_fields(),
            "response_format": response_format,
            "reasoning": {
                "enabled": self.wants_reasoning,
                "max_tokens": self.thinking.budget_tokens,
                "effort": self.output_config.effort,
            },
        }

    def _shown_turns(self) -> list[Turn]:
        """The turns, without the system messages that are empty or that a user's has cleared."""
        turns = [*enumerate(self.messages)]
        last_user = max((index for index, turn in turns if turn.role == "user"), default=0)
        return [
            turn
            for index, turn in turns
            if turn.role != "system"
            or (turn.content and (turn.clear_at == "never" or index >= last_user))
        ]

    def _tool_fields(self) -> dict[str, Any]:
        """The chat request's tools, with those that the conversation has added and removed."""
        blocks = (block for turn in self.messages for block in turn.content)
        changes = [block for block in blocks if isinstance(block, ToolChange)]
        added = {change.tool.name: change.definition for change in changes if change.definition}
        own = [added.pop(tool.name, tool) for tool in self.tools]
        tools = [*own, *added.values()]
        is_removed = {change.tool.name: change.is_removal for change in changes}
        offered = [tool for tool in tools if not is_removed.get(tool.name)]
        choice = self.tool_choice
        chat_choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            "tools": [{"function": tool.as_function()} for tool in offered],
            "tool_choice": chat_choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
