"""From a conversation, whichever API it came through, to a prompt and a way to read the reply."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from appliance.config.frontend import TextConfig
from appliance.frontend.inputs.tokenizer import TOO_LONG, TextEncoder
from appliance.frontend.outputs.model_formats import ModelFormats
from appliance.frontend.outputs.parsers.formats import CallSyntax, as_json
from appliance.frontend.outputs.parsers.message import ParserConfig, ReasoningStart
from appliance.frontend.outputs.parsers.tools import Toolset
from appliance.web.errors import ApiError

Message = dict[str, Any]  # As templates take it, with each call's arguments as an object.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # As the model is shown them.
    variables: dict[str, Any] = field(default_factory=dict)
    continues: bool = False  # The reply goes on from the last message.
    adds_generation_prompt: bool = True  # Unless it continues.


class ChatPromptBuilder:
    def __init__(self, config: TextConfig, encoder: TextEncoder, formats: ModelFormats) -> None:
        self.formats = formats
        self._config = config
        self._encoder = encoder

    def prompt(self, conversation: Conversation) -> list[int]:
        refusals: list[ApiError] = []
        for messages, tools in self._forms(conversation):
            try:
                return self._encoder.encode_chat(
                    messages,
                    tools,
                    conversation.variables,
                    conversation.continues,
                    conversation.adds_generation_prompt,
                )
            except ApiError as error:
                if error.code == TOO_LONG:  # No other form is shorter.
                    raise
                refusals.append(error)
        raise refusals[0]

    def parser_config(
        self,
        prompt: list[int],
        begun: str | None,
        toolset: Toolset | None,
        separates_reasoning: bool,
        is_constrained: bool,
    ) -> ParserConfig:
        """`begun` is the text that the reply goes on from, if it does."""
        formats = self.formats
        usual: ReasoningStart = (
            "inside"
            if formats.reasoning_format and formats.reasoning_format.starts_inside
            else "before"
        )
        start = formats.start_after(prompt) or (formats.start_within(begun) if begun else usual)
        return ParserConfig(
            formats.reasoning_format,
            start,
            formats.tool_format,
            toolset,
            separates_reasoning,
            is_constrained,
        )

    def _forms(self, conversation: Conversation) -> list[tuple[list[Message], list[Any]]]:
        """The usual form, then those for the templates that are known to refuse it."""
        messages, tools, calls = conversation.messages, conversation.tools, self.formats.tool_format
        has_calls = any(message.get("tool_calls") for message in messages)
        if self._config.tool_template:
            if "tool_calls" not in self._config.tool_template:  # It would drop them in silence.
                return [([_with_spelt_calls(m, calls.syntaxes[0]) for m in messages], tools)]
            if calls.id_length:
                messages = [_with_short_ids(message, calls.id_length) for message in messages]
            others = [[*map(_with_encoded_arguments, messages)], _one_call_a_turn(messages)]
            return [(form, tools) for form in [messages, *others * has_calls]]
        messages = _as_plain_turns(messages, calls.syntaxes[0]) if has_calls else messages
        if not tools:
            return [(messages, [])]
        description = _description(tools, calls.syntaxes[0])
        return [(_prefaced(messages, description, role), []) for role in ("system", "user")]


def _with_short_ids(message: Message, length: int) -> Message:
    def short(given: str) -> str:
        is_short = len(given) == length and given.isalnum()
        return given if is_short else hashlib.sha256(given.encode()).hexdigest()[:length]

    if "tool_call_id" in message:
        message = message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _with_encoded_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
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
    """For a template that knows no tools: calls become text, and results a user's turn."""
    turns: list[Message] = []
    results: list[str] = []
    for message in [*messages, {}]:
        if message.get("role") in ("tool", "function"):
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if results:
            turns.append({"role": "user", "content": "\n".join(results)})
            results = []
        turns.append(_with_spelt_calls(message, syntax))
    return turns[:-1]


def _with_spelt_calls(message: Message, syntax: CallSyntax) -> Message:
    turn = dict(message)
    if functions := [call["function"] for call in turn.pop("tool_calls", [])]:
        spelt = syntax.format_calls([(f["name"], f["arguments"]) for f in functions])
        turn["content"] = f"{turn['content']}\n{spelt}".lstrip()
    return turn


def _description(tools: list[dict[str, Any]], syntax: CallSyntax) -> str:
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = syntax.format_calls([("tool_name", {"argument_name": "value"})])
    return (
        "You can call the tools below. Each line gives one, with the JSON Schema of its arguments."
        f"\n<tools>\n{listed}\n</tools>\n\n"
        f"When you need a tool, write its call like this:\n{example}"
    )


def _prefaced(messages: list[Message], text: str, role: str) -> list[Message]:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if role == "user" == first["role"]:
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": role, "content": text}, *messages]
