"""From a conversation, whichever API it came through, to a prompt and its reply's parser."""

import hashlib
from dataclasses import KW_ONLY, dataclass, field
from itertools import groupby
from typing import Any

from appliance.config.frontend import TextConfig
from appliance.frontend.inputs.chat_template import with_encoded_arguments
from appliance.frontend.inputs.template_traits import Message, TemplateTraits
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.outputs.model_formats import ModelFormats
from appliance.frontend.outputs.parsers.message import ParserConfig
from appliance.frontend.outputs.parsers.syntax import CallSyntax, as_json
from appliance.frontend.outputs.parsers.tools import Toolset
from appliance.web.errors import TOO_LONG, ApiError


@dataclass(frozen=True, slots=True)
class Conversation:
    """The input of a chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # As the model is shown them.
    _: KW_ONLY
    variables: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # Unless the final message is continued.


class ChatPromptBuilder:
    """Renders conversations, and adapts them to templates that lack or restrict tools."""

    def __init__(self, config: TextConfig, encoder: TextEncoder, formats: ModelFormats) -> None:
        self.formats = formats
        self._config = config
        self._encoder = encoder
        self._traits = TemplateTraits.find(encoder.chat_template.try_rendering)

    def prompt(self, conversation: Conversation) -> list[int]:
        """The token ids of the first variant of a conversation that the template accepts."""
        refusals: list[ApiError] = []
        variables = self._traits.adapt_variables(
            self._config.default_variables | conversation.variables
        )
        for messages, tools in self._variants(conversation):
            try:
                return self._encoder.encode_chat(
                    messages,
                    tools,
                    variables,
                    continue_final_message=conversation.continue_final_message,
                    add_generation_prompt=conversation.add_generation_prompt,
                )
            except ApiError as error:
                if error.code == TOO_LONG:  # No other variant is shorter.
                    raise
                refusals.append(error)
        raise refusals[0]

    def parser_config(
        self,
        prompt: list[int],
        *,
        continued_text: str | None,
        toolset: Toolset | None,
        separates_reasoning: bool,
        is_constrained: bool,
    ) -> ParserConfig:
        """How to parse the reply to a prompt, which may go on from `continued_text`."""
        formats = self.formats
        start = formats.start_after_prompt(prompt)
        if start is None and continued_text:
            start = formats.start_after_text(continued_text)
        elif start is None:
            start = "inside" if formats.starts_inside_reasoning else "before"
        return ParserConfig(
            reasoning_format=formats.reasoning_format,
            start=start,
            tool_format=formats.tool_format,
            toolset=toolset,
            separates_reasoning=separates_reasoning,
            calls_come_first=is_constrained,
        )

    def _variants(self, conversation: Conversation) -> list[tuple[list[Message], list[Any]]]:
        """The usual messages and tools, then those for the templates that refuse them."""
        messages = self._traits.adapt_messages(conversation.messages)
        variants = self._message_variants(messages)
        if len(joined := _with_inputs_joined(messages)) < len(messages):
            variants += self._message_variants(joined)
        tools = conversation.tools
        if self._config.tool_template or not tools:
            return [(variant, tools) for variant in variants]
        description = _description(tools, self.formats.tool_format.syntaxes[0])
        return [
            (_prefaced(variant, description, role), [])
            for variant in variants
            for role in ("system", "user")
        ]

    def _message_variants(self, messages: list[Message]) -> list[list[Message]]:
        tool_format = self.formats.tool_format
        syntax = tool_format.syntaxes[0]
        has_calls = any(message.get("tool_calls") for message in messages)
        if not self._config.writes_calls:
            if self._config.tool_template:
                return [[_with_calls_as_text(message, syntax) for message in messages]]
            return [_as_plain_turns(messages, syntax) if has_calls else messages]
        if tool_format.id_length:
            messages = [_with_short_ids(message, tool_format.id_length) for message in messages]
        if not has_calls:
            return [messages]
        return [
            messages,
            [*map(with_encoded_arguments, messages)],
            _one_call_per_message(messages),
            [*map(_with_text_as_reasoning, messages)],
        ]


def _with_inputs_joined(messages: list[Message]) -> list[Message]:
    """The messages for a template that takes no user's turn after another, or after a result."""
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = [*group]
        if role != "user":
            turns += run
            continue
        text = "\n\n".join(message["content"] for message in run)
        if turns and turns[-1]["role"] == "tool":
            content = f"{turns[-1]['content']}\n\n<user>\n{text}\n</user>"
            turns[-1] = turns[-1] | {"content": content}
        else:
            turns.append(run[0] | {"content": text})
    return turns


def _with_short_ids(message: Message, length: int) -> Message:
    """The message with each call id hashed to the length that its template demands."""

    def short(given: str) -> str:
        is_short = len(given) == length and given.isalnum()
        return given if is_short else hashlib.sha256(given.encode()).hexdigest()[:length]

    if "tool_call_id" in message:
        message = message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _with_text_as_reasoning(message: Message) -> Message:
    """The message for a template that takes text or reasoning before a call, and not both."""
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    reasoning = f"{message['reasoning_content']}\n\n{message['content']}"
    return message | {"content": "", "reasoning_content": reasoning, "reasoning": reasoning}


def _one_call_per_message(messages: list[Message]) -> list[Message]:
    """The messages with parallel calls split up, for a template that takes one at a time."""
    turns: list[Message] = []
    later: list[Message] = []  # Each follows the result of the call before it.
    for message in messages:
        if message["role"] != "tool":
            turns += later
            later.clear()
        calls = message.get("tool_calls", [])
        turns.append(message | {"tool_calls": calls[:1]} if calls else message)
        if message["role"] == "tool" and later:
            turns.append(later.pop(0))
        later += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return turns + later


def _as_plain_turns(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    """The messages for a template with no tools: calls become text, and results a user's turn."""
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda m: m["role"] in ("tool", "function")):
        if are_results:
            results = [f"<tool_response>\n{m['content']}\n</tool_response>" for m in group]
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += [_with_calls_as_text(message, syntax) for message in group]
    return turns


def _with_calls_as_text(message: Message, syntax: CallSyntax) -> Message:
    turn = dict(message)
    functions = [call["function"] for call in turn.pop("tool_calls", [])]
    if functions:
        text = syntax.format_calls([(f["name"], f["arguments"]) for f in functions])
        turn["content"] = f"{turn['content']}\n{text}".lstrip()
    return turn


def _description(tools: list[dict[str, Any]], syntax: CallSyntax) -> str:
    """The instructions that tell a model its tools, where its template does not."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = syntax.format_calls([("tool_name", {"argument_name": "value"})])
    return (
        "You can call the tools below. Each line gives one, with the JSON Schema of its arguments."
        f"\n<tools>\n{listed}\n</tools>\n\n"
        f"When you need a tool, write its call like this:\n{example}"
    )


def _prefaced(messages: list[Message], text: str, role: str) -> list[Message]:
    """The messages with `text` in their system message, or else first of all under `role`."""
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if role == "user" and first["role"] == "user":
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": role, "content": text}, *messages]
