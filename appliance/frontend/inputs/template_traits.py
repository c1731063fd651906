"""What a chat template can show, as trials at the start find, and how to carry the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, Literal, Self, get_args

Message = dict[str, Any]  # As templates take it, with each call's arguments as an object.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
# Takes messages and variables. The result is empty if the template refuses them.
Render = Callable[[list[Message], dict[str, Any]], str]

_INSTRUCTING_ROLES = "system", "developer"
_EFFORT_VARIABLES = "reasoning_effort", "thinking_effort", "reasoning_strength"
_MARK = "Zq7mark"


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """The defaults are those of a template that shows everything."""

    shows_first_system: bool = True
    shows_later_instructions: bool = True  # In their place, and not moved to the prompt's start.
    # Where the text that an assistant wrote before its calls can go.
    text_before_calls: Literal["with them", "own turn", "first result"] = "with them"
    has_thinking_mode: bool = False  # It switches reasoning by `thinking_mode`.
    effort_variable: str = "reasoning_effort"
    efforts: tuple[str, ...] = get_args(Effort)  # Those that it does not refuse.

    @classmethod
    def find(cls, render: Render) -> Self:
        user = {"role": "user", "content": "Hello"}
        if not render([user], {}):  # Each request will report why.
            return cls()

        def differ(name: str, first: str, second: str) -> bool:
            return render([user], {name: first}) != render([user], {name: second})

        variable = next(
            (v for v in _EFFORT_VARIABLES if differ(v, "low", "high")), "reasoning_effort"
        )
        efforts = (each for each in get_args(Effort) if render([user], {variable: each}))
        return cls(
            shows_first_system=_shows_in_order(render, "system", "user"),
            shows_later_instructions=all(
                _shows_in_order(render, "system", role, "user", "assistant", role, "user", role)
                for role in _INSTRUCTING_ROLES
            ),
            text_before_calls=_place_of_text(render),
            has_thinking_mode=differ("thinking_mode", "enabled", "disabled"),
            effort_variable=variable,
            efforts=tuple(efforts),
        )

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Returns the messages in a form of which the template drops no text."""
        if self.shows_later_instructions:
            messages = _results_before_instructions(messages)
        else:
            messages = _carry_instructions(messages, keeps_first=self.shows_first_system)
        if self.text_before_calls == "own turn":
            messages = _text_in_own_turn(messages)
        elif self.text_before_calls == "first result":
            messages = _text_in_first_result(messages)
        return messages

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Gives the effort and the switch for reasoning the names and values that it knows."""
        adapted = dict(variables)
        if self.has_thinking_mode and "enable_thinking" in adapted:
            adapted.setdefault(
                "thinking_mode", "enabled" if adapted["enable_thinking"] else "disabled"
            )
        if adapted.get("reasoning_effort") not in get_args(Effort):
            return adapted
        if effort := self._nearest_effort(adapted.pop("reasoning_effort")):
            adapted.setdefault(self.effort_variable, effort)
        return adapted

    def _nearest_effort(self, wanted: str) -> str | None:
        """Of two that are as near, it takes the higher."""
        if wanted in self.efforts:
            return wanted
        scale = get_args(Effort)
        known = [each for each in reversed(self.efforts) if each != "none"]
        return min(known, key=lambda e: abs(scale.index(e) - scale.index(wanted)), default=None)


def _shows_in_order(render: Render, *roles: str) -> bool:
    texts = [f"{_MARK}{index}" for index in range(len(roles))]
    prompt = render([{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)], {})
    places = [prompt.find(text) for text in texts]
    return -1 not in places and places == sorted(places)


def _place_of_text(render: Render) -> Literal["with them", "own turn", "first result"]:
    call = {"id": "a" * 9, "type": "function", "function": {"name": f"{_MARK}f", "arguments": {}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": f"{_MARK}t", "tool_calls": [call]},
        {"role": "tool", "content": "Done", "tool_call_id": call["id"]},
    ]
    prompt = render(messages, {})
    ending = [{"role": "assistant", "content": "Bye"}, messages[0]]
    if f"{_MARK}f" not in prompt:  # Its calls are shown as text.
        return "with them"
    if f"{_MARK}t" in prompt:  # gpt-oss takes it for reasoning, which an answer would then drop.
        return "with them" if f"{_MARK}t" in render(messages + ending, {}) else "first result"
    # Some count the turns, and refuse the reply that follows.
    in_own_turn = render(_text_in_own_turn(messages) + ending, {})
    return "own turn" if f"{_MARK}t" in in_own_turn else "first result"


def _text_in_own_turn(messages: list[Message]) -> list[Message]:
    turns = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        turns.append(message)
    return turns


def _text_in_first_result(messages: list[Message]) -> list[Message]:
    turns = list(messages)
    for index, following in enumerate(messages[1:]):
        if turns[index].get("tool_calls") and (text := turns[index]["content"]):
            if following["role"] != "assistant":
                text = f"<assistant>\n{text}\n</assistant>"
            turns[index] = turns[index] | {"content": ""}
            turns[index + 1] = following | {"content": f"{text}\n\n{following['content']}"}
    return turns


def _results_before_instructions(messages: list[Message]) -> list[Message]:
    """Keeps results next to their calls, since some templates look for them only there."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if _is_instruction(message) and turns:
            waiting.append(message)
            continue
        if message["role"] != "tool":
            turns += waiting
            waiting.clear()
        turns.append(message)
    return turns + waiting


def _carry_instructions(messages: list[Message], *, keeps_first: bool) -> list[Message]:
    """Joins the first instructions, and puts each later one into the input that is next to it.

    A turn of its own could break a template's order of roles, or make it drop the reasoning before.
    Either way, the prompt up to the assistant's last reply stays as it was, and so stays cached.
    """
    leading = [*takewhile(_is_instruction, messages)] if keeps_first else []
    turns = [leading[0] | {"role": "system", "content": _text_of(leading)}] if leading else []
    ahead = ""  # Instructions that follow the assistant, and so go with the next input.
    for are_instructions, group in groupby(messages[len(leading) :], _is_instruction):
        first, *rest = group
        if are_instructions:
            text = f"<system>\n{_text_of([first, *rest])}\n</system>"
            if turns and turns[-1]["role"] != "assistant":
                turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{text}"}
            else:
                ahead = text
            continue
        if ahead and first["role"] == "assistant":
            turns.append({"role": "user", "content": ahead})
        elif ahead:
            first = first | {"content": f"{ahead}\n\n{first['content']}"}
        turns += first, *rest
        ahead = ""
    return [*turns, {"role": "user", "content": ahead}] if ahead else turns


def _is_instruction(message: Message) -> bool:
    return message["role"] in _INSTRUCTING_ROLES


def _text_of(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)
