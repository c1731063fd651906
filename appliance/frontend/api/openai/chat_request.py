"""The body of /v1/chat/completions, and the prompt that it stands for."""

from typing import Any, Literal

from pydantic import (
    AliasChoices,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from appliance.frontend.api.openai.logprobs import Logprobs
from appliance.frontend.api.openai.messages import Messages
from appliance.frontend.api.openai.tools import ToolRequest
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.conversation import Conversation
from appliance.frontend.inputs.fields import IdPrompts, ThinkingBudget, TopCount
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.known_fields import CHAT_FIELDS
from appliance.frontend.inputs.media.sources import MediaInput
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.inputs.template_traits import Effort
from appliance.web.errors import invalid
from appliance.web.fields import Metadata


class Reasoning(Body):
    """Whether and how long the model reasons, and whether the reply shows it."""

    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    max_tokens: ThinkingBudget | None = None
    exclude: bool = False


class ChatRequest(ToolRequest):
    """The body of /v1/chat/completions."""

    unsupported = CHAT_FIELDS

    messages: Messages = []
    input_ids: IdPrompts = None  # In place of the messages.
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"  # `auto` is as --allow-auto-truncate.
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    store: bool = False
    metadata: Metadata | None = None

    @field_validator("metadata", mode="wrap")
    @classmethod
    def _check_if_stored(
        cls, metadata: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        """Gateways put all kinds of values there, which do no harm if nothing is stored."""
        return validate(metadata) if info.data.get("store") else None

    @property
    def reasoning_budget(self) -> int | None:
        """The most tokens of reasoning: 0 if it is off, since some templates open it regardless."""
        if self._thinking_variables().get("thinking") is False:
            return 0
        given = self.reasoning.max_tokens
        return super().reasoning_budget if given is None else given

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    @property
    def continued_text(self) -> str | None:
        """The text of the assistant's that the reply goes on from, if it does."""
        return self.messages[-1].text() if self.continue_final_message and self.messages else None

    @property
    def echoed_text(self) -> str:
        """With `echo`, the last message's text, if the reply goes on in the same role."""
        if not (self.echo and self.messages):
            return ""
        last = self.messages[-1]
        return last.text() if last.role == "assistant" or not self.add_generation_prompt else ""

    @property
    def media_inputs(self) -> list[MediaInput]:
        return [
            part._replace(field=f"messages.{index}.content")
            for index, message in enumerate(self.messages)
            for part in message.content
            if isinstance(part, MediaInput)
        ]

    def reply_logprobs(self, prompts: PromptProcessor) -> Logprobs:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs: true`")
        return Logprobs(self, self.top_logprobs if self.logprobs else None, prompts)

    def to_prompt(self, prompts: PromptProcessor, must_fit: bool = True) -> FieldValue:
        """The prompt's token ids, with a placeholder for each media item."""
        if self.input_ids is not None:
            if not isinstance(self.input_ids, list):
                raise invalid("input_ids", "give a list of token ids")
            prompts.check_ids("input_ids", self.input_ids)
            return FieldValue("input_ids", self.input_ids)
        self._check_messages()
        if must_fit:
            prompts.check_length("messages", sum(len(message.text()) for message in self.messages))
        media_marker = prompts.encoder("messages").chat_template.media_marker
        conversation = Conversation(
            messages=[message.for_template(media_marker) for message in self.messages],
            tools=self.shown_tools(),
            variables=self._thinking_variables() | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
        return FieldValue("messages", prompts.chat_builder("messages").prompt(conversation))

    def _check_messages(self) -> None:
        if not self.messages:
            raise invalid("messages", "Field required")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's")
        for index, message in enumerate(self.messages):
            if message.tool_calls and message.role != "assistant":
                raise invalid(f"messages.{index}.tool_calls", "only the assistant calls tools")

    def _thinking_variables(self) -> dict[str, Any]:
        """The template's variables for the reasoning effort, and for reasoning on or off."""
        effort = self.reasoning.effort or self.reasoning_effort
        variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
        is_on = self.reasoning.enabled
        if is_on is None and effort:
            is_on = effort != "none"
        switches = "enable_thinking", "thinking"  # Families differ in the name.
        if is_on is None or self.chat_template_kwargs.keys() & switches:
            return variables
        return variables | dict.fromkeys(switches, is_on)
