"""Renders messages to a prompt's text with the model's Jinja chat template."""

import inspect
import secrets
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from appliance.config.errors import first_line
from appliance.config.frontend import ContentParts, TextConfig
from appliance.config.media import Modality
from appliance.frontend.outputs.parsers.syntax import as_json
from appliance.web.errors import ApiError, invalid

_RESERVED_VARIABLES = frozenset(["messages", "conversations", "raise_exception", "strftime_now"])
_TEMPLATE_ERRORS = TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError


class ChatTemplateRenderer:
    """A `transformers` tokenizer's `apply_chat_template`, for messages that may hold media."""

    def __init__(self, tokenizer: Any, config: TextConfig) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._media_fence = secrets.token_hex(16)  # No caller can know it.
        self._reserved_variables = _RESERVED_VARIABLES | {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
        }

    @property
    def templates(self) -> dict[str, str | None]:
        """The chat templates that came with the tokenizer, by name."""
        templates = self._tokenizer.chat_template
        return templates if isinstance(templates, dict) else {"default": templates}

    def media_marker(self, modality: Modality) -> str:
        """The text that stands for a media item in a message's content, until `render`."""
        return f"{self._media_fence}{modality}{self._media_fence}"

    def content_parts(
        self, template: str | None, placeholders: dict[Modality, str]
    ) -> ContentParts:
        """Tries whether a template drops a string, and whether it writes placeholders itself."""
        if not template:
            return "never"
        text = secrets.token_hex(8)
        if text not in self._trial(template, text):
            return "always" if text in self._trial(template, self._as_parts(text)) else "never"
        for modality, placeholder in placeholders.items():
            if placeholder in self._trial(template, self._as_parts(self.media_marker(modality))):
                return "with media"
        return "never"

    def check_variables(self, variables: dict[str, Any]) -> None:
        """Refuses `chat_template_kwargs` that would override the rendering's own arguments."""
        if reserved := sorted(self._reserved_variables & variables.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]!r} is not for a request to set")

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        continue_final_message: bool,
        add_generation_prompt: bool,
    ) -> str:
        config = self._config
        template = config.tool_template if "tools" in variables else config.chat_template
        if not template:
            raise invalid(
                "messages",
                "this model has no chat template: use /v1/completions, "
                "or start with --chat-template",
            )
        if "developer" not in template:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if config.placeholders or config.content_parts == "always":
            messages = [m | {"content": self._with_media(m["content"])} for m in messages]
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **variables,
            )
        except _TEMPLATE_ERRORS as error:
            message = f"the chat template refuses them: {first_line(error)}"
            raise invalid("messages", message) from None
        return prompt

    def with_config(self, config: TextConfig) -> "ChatTemplateRenderer":
        return ChatTemplateRenderer(self._tokenizer, config)

    def try_rendering(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """The prompt, or nothing if the template refuses. Some take arguments only as text."""
        for variant in messages, [*map(with_encoded_arguments, messages)]:
            with suppress(ApiError):
                return self.render(
                    variant, variables, continue_final_message=False, add_generation_prompt=True
                )
        return ""

    def _trial(self, template: str, content: str | list[dict[str, str]]) -> str:
        """What a template makes of one message. It is empty if the template refuses that."""
        messages = [{"role": "user", "content": content}]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False
                )
            )
        except _TEMPLATE_ERRORS:
            return ""

    def _with_media(self, content: str) -> str | list[dict[str, str]]:
        parts = self._config.content_parts
        if parts == "always" or (parts == "with media" and self._media_fence in content):
            return self._as_parts(content)
        for modality, placeholder in self._config.placeholders.items():
            content = content.replace(self.media_marker(modality), f"{placeholder}\n")
        return content

    def _as_parts(self, content: str) -> list[dict[str, str]]:
        parts = []
        for index, piece in enumerate(content.split(self._media_fence)):
            if index % 2:  # Text and modalities alternate.
                parts.append({"type": piece, piece: ""})
            elif piece:
                parts.append({"type": "text", "text": piece})
        return parts or [{"type": "text", "text": ""}]


def with_encoded_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """The message with each call's arguments as JSON text, for a template that joins strings."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
