"""How each family of models spells its tool calls and its thoughts.

White space in a spelling is what a grammar writes there. A parser takes any amount, or none.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True, slots=True)
class TagArguments:
    """Each argument is `before` KEY `between` VALUE `after`. A string is raw text."""

    before: str
    between: str
    after: str
    pad: str = ""  # On both sides of a value.
    between_json: str = ""  # Replaces `between` where the value is not a string.


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """The arguments are `opening` KEY `assign` VALUE, ... `closing`. A string is quoted."""

    opening: str
    assign: str
    closing: str
    quote: str = ""  # Around raw text. Python's quotes always count.


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """`opening`, the calls with `separator` between them, and `closing`.

    A call is `before` NAME `between` ARGUMENTS `after`.
    """

    opening: str = ""
    before: str = ""
    between: str = ""
    arguments: TagArguments | LiteralArguments | None = None  # None is a JSON object.
    after: str = ""
    separator: str = ""
    closing: str = ""
    envelope: str = ""  # The name is in a JSON object, and the arguments are under this key.
    is_numbered: bool = False  # NAME is followed by a colon and the call's number.
    is_bare: bool = False  # It has no marker, and so counts only where the answer begins.

    @property
    def trigger(self) -> str:
        return (self.opening or self.before).split()[0]

    def head(self, name: str) -> str:
        """A call up to its number, if it has one."""
        if self.envelope:
            return f'{self.before}{{"name": {json.dumps(name)}, "{self.envelope}": '
        return self.before + name

    @property
    def tail(self) -> str:
        return "}" * bool(self.envelope) + self.after

    def format_calls(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        spelt = [
            f"{self.head(name)}{f':{k}' * self.is_numbered}{self.between}"
            f"{self._spell_arguments(arguments)}{self.tail}"
            for k, (name, arguments) in enumerate(calls)
        ]
        return self.opening + self.separator.join(spelt) + self.closing

    def _spell_arguments(self, arguments: dict[str, Any]) -> str:
        style, parts = self.arguments, []
        if style is None:
            return as_json(arguments)
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            if isinstance(style, LiteralArguments):
                quoted = style.quote + value + style.quote if is_text and style.quote else None
                parts.append(key + style.assign + (quoted or as_json(value)))
            else:
                between = style.between if is_text else style.between_json or style.between
                padded = style.pad + (value if is_text else as_json(value)) + style.pad
                parts.append(style.before + key + between + padded + style.after)
        if isinstance(style, LiteralArguments):
            return style.opening + ",".join(parts) + style.closing
        return "".join(parts)


@dataclass(frozen=True, slots=True)
class ToolFormat:
    syntaxes: tuple[CallSyntax, ...]
    sign: str  # What shows in a chat template that uses this format.
    id_length: int = 0  # Its template accepts only ids of this length.
    is_single: bool = False  # A reply ends with its first call.


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    starts_inside: bool = False  # Even if the prompt did not open a thought.
    ended_by: str = ""  # The answer may also begin with this, in place of `closing`.
    answer: str = ""  # Harmony's heading of the answer.


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def markers(described: ToolFormat | ReasoningFormat) -> str:
    """All of its fixed text."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, tuple):
            for item in value:
                yield from texts(item)
        elif isinstance(value, str):
            yield value

    return " ".join(texts(astuple(described)))


def _format(sign: str, **syntax: Any) -> ToolFormat:
    return ToolFormat((CallSyntax(**syntax),), sign)


def _deepseek(text: str) -> str:
    """DeepSeek and Step write their markers with wide bars."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def _named(table: dict[str, Any]) -> Any:
    return MappingProxyType(
        {name: value for names, value in table.items() for name in names.split()}
    )


_LLAMA = CallSyntax(opening="<|python_tag|>", envelope="parameters", separator="; ")
_DEEPSEEK = CallSyntax(
    opening=_deepseek("<|tool~calls~begin|>"),
    before=_deepseek("<|tool~call~begin|>"),
    between=_deepseek("<|tool~sep|>"),
    after=_deepseek("<|tool~call~end|>"),
    closing=_deepseek("<|tool~calls~end|>"),
)
_GRANITE = CallSyntax("<|tool_call|> [", envelope="arguments", separator=", ", closing="]")
_KIMI_SECTION = "<|tool_calls_section_begin|>"

# A template is given the first format whose sign it holds.
TOOL_FORMATS: Mapping[str, ToolFormat] = _named(
    {
        "gpt-oss": ToolFormat(
            (
                CallSyntax(
                    before="<|channel|>commentary to=functions.",
                    between=" <|constrain|>json<|message|>",
                ),
            ),
            sign="<|channel|>",
            is_single=True,
        ),
        "kimi_k2": _format(
            _KIMI_SECTION,
            opening=_KIMI_SECTION,
            before="<|tool_call_begin|>functions.",
            is_numbered=True,
            between="<|tool_call_argument_begin|>",
            after="<|tool_call_end|>",
            closing="<|tool_calls_section_end|>",
        ),
        "deepseekv32": _format(
            "DSML",
            opening=_deepseek("<|DSML|function_calls>\n"),
            before=_deepseek('<|DSML|invoke name="'),
            between='">\n',
            arguments=TagArguments(
                _deepseek('<|DSML|parameter name="'),
                '" string="true">',
                _deepseek("</|DSML|parameter>\n"),
                between_json='" string="false">',
            ),
            after=_deepseek("</|DSML|invoke>\n"),
            closing=_deepseek("</|DSML|function_calls>"),
        ),
        "step3": _format(
            "<steptml:invoke",
            opening=_deepseek("<|tool_calls_begin|>"),
            before=_deepseek('<|tool_call_begin|>function<|tool_sep|><steptml:invoke name="'),
            between='">',
            arguments=TagArguments('<steptml:parameter name="', '">', "</steptml:parameter>"),
            after=_deepseek("</steptml:invoke> <|tool_call_end|>"),
            closing=_deepseek("<|tool_calls_end|>"),
        ),
        "deepseekv3": ToolFormat(
            (
                replace(
                    _DEEPSEEK,
                    before=f"{_DEEPSEEK.before}function{_DEEPSEEK.between}",
                    between="\n```json\n",
                    after=f"\n```{_DEEPSEEK.after}",
                    separator="\n",
                ),
            ),
            sign=f"```{_DEEPSEEK.after}",
        ),
        "deepseekv31": ToolFormat((_DEEPSEEK,), _DEEPSEEK.opening),
        "minimax-m2": _format(
            "<minimax:tool_call>",
            opening="<minimax:tool_call>\n",
            before='<invoke name="',
            between='">\n',
            arguments=TagArguments('<parameter name="', '">', "</parameter>\n"),
            after="</invoke>\n",
            closing="</minimax:tool_call>",
        ),
        "gemma4": _format(
            "<|tool_call>",
            before="<|tool_call>call:",
            arguments=LiteralArguments("{", ":", "}", quote='<|"|>'),
            after="<tool_call|>",
        ),
        "qwen3_coder step3p5 step5 nanbeige": _format(
            "<parameter=",
            before="<tool_call>\n<function=",
            between=">\n",
            arguments=TagArguments("<parameter=", ">", "</parameter>\n", pad="\n"),
            after="</function>\n</tool_call>",
            separator="\n",
        ),
        "glm45 glm": _format(
            "<arg_key>",
            before="<tool_call>",
            between="\n",
            arguments=TagArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
            after="</tool_call>",
            separator="\n",
        ),
        "mistral": ToolFormat(
            (
                CallSyntax("[TOOL_CALLS] [", envelope="arguments", separator=", ", closing="]"),
                CallSyntax(before="[TOOL_CALLS]", between="[ARGS]"),
            ),
            sign="[TOOL_CALLS]",
            id_length=9,
        ),
        "granite": ToolFormat(  # The small models leave the bars out.
            (_GRANITE, replace(_GRANITE, opening="<tool_call> [")), sign="<|tool_call|>"
        ),
        "hermes qwen25 qwen": _format(
            "<tool_call>",
            before="<tool_call>\n",
            envelope="arguments",
            after="\n</tool_call>",
            separator="\n",
        ),
        "pythonic": _format(
            "[func_name1(",
            opening="[",
            arguments=LiteralArguments("(", "=", ")"),
            separator=", ",
            closing="]",
            is_bare=True,
        ),
        "llama3": ToolFormat(
            (replace(_LLAMA, opening="", is_bare=True), _LLAMA), sign='"parameters": '
        ),
    }
)

_THINK = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
)
# A template is given the first format whose opening, or whose other ending, it holds.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = _named(
    {
        "gpt-oss": HARMONY,
        "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
        "kimi_k2": replace(_THINK, ended_by=_KIMI_SECTION),
        "qwen3 glm45 deepseek-v3 minimax interns1 dots nanbeige": _THINK,
        "deepseek-r1 step3 qwen3-thinking step3p5 gigachat35": replace(_THINK, starts_inside=True),
    }
)


def detect_tools(template: str) -> str | None:
    joined = "".join(template.replace("'", "").replace("+", "").split())  # As Jinja would.
    signs = {name: "".join(known.sign.split()) for name, known in TOOL_FORMATS.items()}
    return next((name for name, sign in signs.items() if sign in joined), None)


def detect_reasoning(template: str) -> str | None:
    for name, known in REASONING_FORMATS.items():
        if (known.opening in template or known.closing in template) and known.ended_by in template:
            return name
    return None
