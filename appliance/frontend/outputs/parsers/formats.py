"""How each family of models writes its tool calls and its reasoning.

Both the parsers and the grammars are made from these tables.
"""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from appliance.frontend.outputs.parsers.syntax import (
    CallLabel,
    CallSyntax,
    ElementArguments,
    LiteralArguments,
    ReasoningFormat,
    TagArguments,
    ToolFormat,
)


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


def _dsml(section: str, template_marker: str) -> ToolFormat:
    return _single_syntax(
        template_marker,
        opening=_deepseek(f"<|DSML|{section}>\n"),
        before=_deepseek('<|DSML|invoke name="'),
        between='">\n',
        arguments=TagArguments(
            _deepseek('<|DSML|parameter name="'),
            '" string="true">',
            _deepseek("</|DSML|parameter>\n"),
            between_json='" string="false">',
        ),
        after=_deepseek("</|DSML|invoke>\n"),
        closing=_deepseek(f"</|DSML|{section}>"),
    )


_KIMI_SECTION = "<|tool_calls_section_begin|>"
_MINIMAX_PREFIX = "]<]minimax[>["
_THINK = ReasoningFormat("<think>", "</think>")
_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    message_ends=("<|end|>", "<|call|>", "<|return|>"),
    reasoning_header="analysis",
    answer_header="<|channel|>final<|message|>",
)
_MUSE = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    message_ends=("<|eom|>", "<|eot|>"),
    reasoning_header="to=self",
    answer_header=" to=user<|message|>",
)
_KIMI_K3 = ReasoningFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|><|open|>response<|sep|>",
    ignored=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
_PYTHONIC = CallSyntax(
    opening="[", arguments=LiteralArguments("(", "=", ")"), separator=", ", closing="]"
)
_MISTRAL = CallSyntax(before="[TOOL_CALLS]", between="[ARGS]")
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

# A template is given the first format whose `template_marker` it holds. Of a format's names, the
# first is SGLang's where it has one, and the others are its aliases and vLLM's.
TOOL_FORMATS: Mapping[str, ToolFormat] = _with_aliases(
    {
        "gpt-oss openai": ToolFormat(
            (
                CallSyntax(
                    before="<|channel|>commentary to=functions.",
                    between=" <|constrain|>json<|message|>",
                ),
            ),
            template_marker="<|channel|>",
            is_single=True,
            reasoning_format=_HARMONY,
        ),
        "muse_glimmer muse": ToolFormat(
            (
                CallSyntax(
                    header=" to=NAME<|message|><atem:function_calls>\n",
                    before='<atem:invoke name="',
                    between='">\n',
                    arguments=TagArguments('<atem:parameter name="', '">', "</atem:parameter>\n"),
                    after="</atem:invoke>\n</atem:function_calls>",
                    separator=_MUSE.closing,
                ),
            ),
            template_marker="<atem:invoke",
            reasoning_format=_MUSE,
        ),
        "kimi_k3": ToolFormat(
            (
                CallSyntax(
                    opening="<|close|>response<|sep|><|open|>tools<|sep|>",
                    before='<|open|>call tool="',
                    label=CallLabel('" index="', first_number=1),
                    between='"<|sep|>',
                    arguments=TagArguments(
                        '<|open|>argument key="',
                        '" type="string"<|sep|>',
                        "<|close|>argument<|sep|>",
                        between_json='" type="TYPE"<|sep|>',
                    ),
                    after="<|close|>call<|sep|>",
                    closing="<|close|>tools<|sep|>",
                ),
            ),
            template_marker="<|open|> <|sep|> argument",
            reasoning_format=_KIMI_K3,
        ),
        "kimi_k2": ToolFormat(
            (
                CallSyntax(
                    opening=_KIMI_SECTION,
                    before="<|tool_call_begin|>functions.",
                    label=CallLabel(":"),
                    between="<|tool_call_argument_begin|>",
                    after="<|tool_call_end|>",
                    closing="<|tool_calls_section_end|>",
                ),
            ),
            template_marker=_KIMI_SECTION,
            numbers_ids=True,
        ),
        "deepseekv4 deepseek_v4": _dsml("tool_calls", template_marker="DSML tool_calls>"),
        "deepseekv32 deepseek_v32": _dsml("function_calls", template_marker="DSML"),
        "step3": _single_syntax(
            "<steptml:invoke",
            opening=_deepseek("<|tool_calls_begin|>"),
            before=_deepseek('<|tool_call_begin|>function<|tool_sep|><steptml:invoke name="'),
            between='">',
            arguments=TagArguments('<steptml:parameter name="', '">', "</steptml:parameter>"),
            after=_deepseek("</steptml:invoke> <|tool_call_end|>"),
            closing=_deepseek("<|tool_calls_end|>"),
        ),
        "deepseekv3 deepseek_v3": ToolFormat(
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
        "deepseekv31 deepseek_v31": ToolFormat((_DEEPSEEK,), _DEEPSEEK.opening),
        "minimax-m3 minimax_m3": _single_syntax(
            _MINIMAX_PREFIX,
            opening=f"{_MINIMAX_PREFIX}<tool_call>\n",
            before=f'{_MINIMAX_PREFIX}<invoke name="',
            between='">',
            arguments=ElementArguments(_MINIMAX_PREFIX),
            after=f"{_MINIMAX_PREFIX}</invoke>\n",
            closing=f"{_MINIMAX_PREFIX}</tool_call>",
        ),
        "minimax-m2 minimax_m2": _single_syntax(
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
        "qwen3_coder qwen3_xml qwen4 step3p5 step5 nanbeige": _single_syntax(
            "<parameter=",
            before="<tool_call>\n<function=",
            between=">\n",
            arguments=TagArguments("<parameter=", ">", "</parameter>\n", pad="\n"),
            after="</function>\n</tool_call>",
            separator="\n",
        ),
        "glm45 glm glm47": _single_syntax(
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
                _MISTRAL,
                replace(_MISTRAL, label=CallLabel("[CALL_ID]", "[A-Za-z0-9]{9}", 10**8)),
            ),
            template_marker="[TOOL_CALLS]",
            id_length=9,
        ),
        "granite": ToolFormat(  # The small models leave the bars out.
            (_GRANITE, replace(_GRANITE, opening="<tool_call> [")), template_marker="<|tool_call|>"
        ),
        "hermes qwen25 qwen qwen3_json granite4": _single_syntax(
            "<tool_call>",
            before="<tool_call>\n",
            arguments_key="arguments",
            after="\n</tool_call>",
            separator="\n",
        ),
        "lfm2": ToolFormat(
            (replace(_PYTHONIC, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),),
            template_marker="<|tool_call_start|>",
        ),
        "pythonic": ToolFormat((replace(_PYTHONIC, is_bare=True),), template_marker="[func_name1("),
        "llama3 llama3_json llama4_json": ToolFormat(
            (replace(_LLAMA, opening="", is_bare=True), _LLAMA), template_marker='"parameters": '
        ),
    }
)

# A template is given the first format whose opening, or whose other ending, it holds.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = _with_aliases(
    {
        "gpt-oss openai_gptoss": _HARMONY,
        "muse_glimmer muse": _MUSE,
        "kimi_k3": _KIMI_K3,
        "minimax-m3 minimax_m3": ReasoningFormat(
            "<mm:think>", "</mm:think>", may_skip_opening=True
        ),
        "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
        "kimi_k2": replace(_THINK, ended_by=_KIMI_SECTION),
        "qwen3 glm45 deepseek-v3 minimax interns1 dots nanbeige": _THINK,
        "qwen4 glm47 deepseek_v3 deepseek-v4 deepseek_v4 nemotron_3 nemotron_v3 olmo3": _THINK,
        "deepseek-r1 step3 qwen3-thinking step3p5 gigachat35": replace(_THINK, starts_inside=True),
        "deepseek_r1 minimax_m2 step5": replace(_THINK, starts_inside=True),
    }
)


def detect_tools(template: str) -> str | None:
    """The name of the tool format that a chat template writes."""
    # Jinja joins 'a' + 'b', so a marker may be split among strings.
    joined = "".join(template.replace("'", "").replace("+", "").split())
    for name, tool_format in TOOL_FORMATS.items():
        if all(word in joined for word in tool_format.template_marker.split()):
            return name
    return None


def detect_reasoning(template: str) -> str | None:
    """The name of the reasoning format that a chat template writes."""
    for name, known in REASONING_FORMATS.items():
        if (known.opening in template or known.closing in template) and known.ended_by in template:
            return name
    return None
