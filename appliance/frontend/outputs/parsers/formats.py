"""How each family of models writes its tool calls and its reasoning.

Both the parsers and the grammars are made from these tables. White space in a syntax is what a
grammar writes there. A parser takes any amount, or none.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True, slots=True)
class TagArguments:
    """Arguments in XML-like tags: each is `before` KEY `between` VALUE `after`.

    A string is raw text, and any other value is JSON.
    """

    before: str
    between: str
    after: str
    pad: str = ""  # On both sides of a value.
    between_json: str = ""  # Replaces `between` where the value is not a string.

    def format(self, arguments: dict[str, Any]) -> str:
        tags = []
        for key, value in arguments.items():
            if isinstance(value, str):
                between = self.between
            else:
                between = self.between_json or self.between
                value = as_json(value)
            tags.append(f"{self.before}{key}{between}{self.pad}{value}{self.pad}{self.after}")
        return "".join(tags)


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """Arguments as in a programming language: `opening` KEY `assign` VALUE, ... `closing`."""

    opening: str
    assign: str
    closing: str
    quote: str = ""  # Around a string's raw text. Python's quotes always count too.

    def format(self, arguments: dict[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            is_raw = isinstance(value, str) and self.quote
            literal = f"{self.quote}{value}{self.quote}" if is_raw else as_json(value)
            members.append(key + self.assign + literal)
        return self.opening + ",".join(members) + self.closing


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    """One way to write tool calls: `opening`, the calls with `separator` between, and `closing`.

    A call is `before` NAME `between` ARGUMENTS `after`.
    """

    opening: str = ""
    before: str = ""
    between: str = ""
    arguments: TagArguments | LiteralArguments | None = None  # None is a JSON object.
    after: str = ""
    separator: str = ""
    closing: str = ""
    arguments_key: str = ""  # If set, a call is a JSON object with "name" and this key.
    is_numbered: bool = False  # NAME is followed by a colon and the call's number.
    is_bare: bool = False  # It has no marker, and so counts only where the answer begins.

    @property
    def trigger(self) -> str:
        """The marker that shows, in free text, that calls begin."""
        return (self.opening or self.before).split()[0]

    def head(self, name: str) -> str:
        """A call's text up to its number, if it has one, or else up to `between`."""
        if self.arguments_key:
            return f'{self.before}{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        return self.before + name

    @property
    def tail(self) -> str:
        """A call's text after its arguments."""
        return "}" + self.after if self.arguments_key else self.after

    def format_calls(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """The text of these (name, arguments) calls, as the model would write it."""
        format_arguments = self.arguments.format if self.arguments else as_json
        texts = []
        for index, (name, arguments) in enumerate(calls):
            number = f":{index}" if self.is_numbered else ""
            start = self.head(name) + number + self.between
            texts.append(start + format_arguments(arguments) + self.tail)
        return self.opening + self.separator.join(texts) + self.closing


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """What --tool-call-parser names. Where we write a call ourselves, we use the first syntax."""

    syntaxes: tuple[CallSyntax, ...]
    template_marker: str  # Text that shows in a chat template that uses this format.
    id_length: int = 0  # If set, its template accepts only call ids of this length.
    is_single: bool = False  # A reply ends with its first call.


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """What --reasoning-parser names: the markers around a reply's reasoning."""

    opening: str
    closing: str
    starts_inside: bool = False  # A reply reasons even if the prompt has no `opening`.
    ended_by: str = ""  # The answer may also begin with this, in place of `closing`.
    answer_header: str = ""  # What Harmony writes before the answer.


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def markers(output_format: ToolFormat | ReasoningFormat) -> str:
    """All of a format's fixed text, joined by spaces."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, tuple):
            for item in value:
                yield from texts(item)
        elif isinstance(value, str):
            yield value

    return " ".join(texts(astuple(output_format)))


def _single_syntax(template_marker: str, **syntax: Any) -> ToolFormat:
    return ToolFormat((CallSyntax(**syntax),), template_marker)


def _deepseek(text: str) -> str:
    """Puts in the wide bars and low blocks of DeepSeek's and Step's markers, for | and ~."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def _with_aliases(table: dict[str, Any]) -> Any:
    """A table in which each of a key's space-separated names is a key of its own."""
    return MappingProxyType(
        {name: value for names, value in table.items() for name in names.split()}
    )


_LLAMA = CallSyntax(opening="<|python_tag|>", arguments_key="parameters", separator="; ")
_DEEPSEEK = CallSyntax(
    opening=_deepseek("<|tool~calls~begin|>"),
    before=_deepseek("<|tool~call~begin|>"),
    between=_deepseek("<|tool~sep|>"),
    after=_deepseek("<|tool~call~end|>"),
    closing=_deepseek("<|tool~calls~end|>"),
)
_GRANITE = CallSyntax(
    opening="<|tool_call|> [", arguments_key="arguments", separator=", ", closing="]"
)
_KIMI_SECTION = "<|tool_calls_section_begin|>"

# A template is given the first format whose `template_marker` it holds.
TOOL_FORMATS: Mapping[str, ToolFormat] = _with_aliases(
    {
        "gpt-oss": ToolFormat(
            (
                CallSyntax(
                    before="<|channel|>commentary to=functions.",
                    between=" <|constrain|>json<|message|>",
                ),
            ),
            template_marker="<|channel|>",
            is_single=True,
        ),
        "kimi_k2": _single_syntax(
            _KIMI_SECTION,
            opening=_KIMI_SECTION,
            before="<|tool_call_begin|>functions.",
            is_numbered=True,
            between="<|tool_call_argument_begin|>",
            after="<|tool_call_end|>",
            closing="<|tool_calls_section_end|>",
        ),
        "deepseekv32": _single_syntax(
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
        "step3": _single_syntax(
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
            template_marker=f"```{_DEEPSEEK.after}",
        ),
        "deepseekv31": ToolFormat((_DEEPSEEK,), _DEEPSEEK.opening),
        "minimax-m2": _single_syntax(
            "<minimax:tool_call>",
            opening="<minimax:tool_call>\n",
            before='<invoke name="',
            between='">\n',
            arguments=TagArguments('<parameter name="', '">', "</parameter>\n"),
            after="</invoke>\n",
            closing="</minimax:tool_call>",
        ),
        "gemma4": _single_syntax(
            "<|tool_call>",
            before="<|tool_call>call:",
            arguments=LiteralArguments("{", ":", "}", quote='<|"|>'),
            after="<tool_call|>",
        ),
        "qwen3_coder step3p5 step5 nanbeige": _single_syntax(
            "<parameter=",
            before="<tool_call>\n<function=",
            between=">\n",
            arguments=TagArguments("<parameter=", ">", "</parameter>\n", pad="\n"),
            after="</function>\n</tool_call>",
            separator="\n",
        ),
        "glm45 glm": _single_syntax(
            "<arg_key>",
            before="<tool_call>",
            between="\n",
            arguments=TagArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
            after="</tool_call>",
            separator="\n",
        ),
        "mistral": ToolFormat(
            (
                CallSyntax(
                    opening="[TOOL_CALLS] [", arguments_key="arguments", separator=", ", closing="]"
                ),
                CallSyntax(before="[TOOL_CALLS]", between="[ARGS]"),
            ),
            template_marker="[TOOL_CALLS]",
            id_length=9,
        ),
        "granite": ToolFormat(  # The small models leave the bars out.
            (_GRANITE, replace(_GRANITE, opening="<tool_call> [")), template_marker="<|tool_call|>"
        ),
        "hermes qwen25 qwen": _single_syntax(
            "<tool_call>",
            before="<tool_call>\n",
            arguments_key="arguments",
            after="\n</tool_call>",
            separator="\n",
        ),
        "pythonic": _single_syntax(
            "[func_name1(",
            opening="[",
            arguments=LiteralArguments("(", "=", ")"),
            separator=", ",
            closing="]",
            is_bare=True,
        ),
        "llama3": ToolFormat(
            (replace(_LLAMA, opening="", is_bare=True), _LLAMA), template_marker='"parameters": '
        ),
    }
)

_THINK = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)
# A template is given the first format whose opening, or whose other ending, it holds.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = _with_aliases(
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


def is_harmony(reasoning_format: ReasoningFormat | None, tool_format: ToolFormat | None) -> bool:
    """Whether replies are in gpt-oss's channels, which carry both reasoning and tool calls."""
    return reasoning_format is HARMONY or tool_format is TOOL_FORMATS["gpt-oss"]


def detect_tools(template: str) -> str | None:
    """The name of the tool format that a chat template writes."""
    # Jinja joins 'a' + 'b', so a marker may be split among strings.
    joined = "".join(template.replace("'", "").replace("+", "").split())
    for name, tool_format in TOOL_FORMATS.items():
        if "".join(tool_format.template_marker.split()) in joined:
            return name
    return None


def detect_reasoning(template: str) -> str | None:
    """The name of the reasoning format that a chat template writes."""
    for name, known in REASONING_FORMATS.items():
        if (known.opening in template or known.closing in template) and known.ended_by in template:
            return name
    return None
