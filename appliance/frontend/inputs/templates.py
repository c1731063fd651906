"""Templates for models that ship none: for chat, and for filling in the middle."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class ChatTemplate(NamedTuple):
    """A built-in chat template, in Jinja."""

    source: str
    turn_end: str = ""  # Ends a reply, beside the model's own end tokens.


def _template_from_turns(system: str, user: str, assistant: str, bos: bool = True) -> str:
    """The template that writes each role's turn so, with `@` for the content and `$` for EOS."""
    cases = "".join(
        f"{{% if m.role == '{role}' %}}{{{{ {_as_jinja(turn)} }}}}{{% endif %}}"
        for role, turn in (("system", system), ("user", user), ("assistant", assistant))
    )
    other = "{% if m.role not in ['system', 'user', 'assistant'] %}"
    other += "{{ raise_exception('the role ' + m.role + ' has no place here') }}{% endif %}"
    start = "{{ bos_token or '' }}" if bos else ""
    generation_prompt = _as_jinja(assistant.partition("@")[0].rstrip(" "))
    return (
        f"{start}{{% for m in messages %}}{cases}{other}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {generation_prompt} }}}}{{% endif %}}"
    )


def _as_jinja(turn: str) -> str:
    return repr(turn).replace("@", "' + m.content + '").replace("$", "' + eos_token + '")


def _template_from_turn(turn: str, bos: bool = True) -> str:
    """The template that writes all turns alike, with `{}` for the role."""
    system, user, assistant = (turn.format(role) for role in ("system", "user", "assistant"))
    return _template_from_turns(system, user, assistant, bos)


# For Llama 2 and Mistral, which put the system's text inside the first instruction.
_INSTRUCTIONS = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% for m in messages[has_system | int :] %}"
    "{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ (bos_token if EACH or loop.first else '') + '[INST] '"
    " + (SYSTEM if has_system and loop.first else '') + m.content + ' [/INST]' }}"
    "{% endif %}{% endfor %}"
)
_GEMMA_USER = "<start_of_turn>user\n@<end_of_turn>\n"

CHAT_TEMPLATES: Mapping[str, ChatTemplate] = MappingProxyType(
    {
        "chatml": ChatTemplate(
            _template_from_turn("<|im_start|>{}\n@<|im_end|>\n", bos=False), "<|im_end|>"
        ),
        "llama-2": ChatTemplate(
            _INSTRUCTIONS.replace("EACH", "true").replace(
                "SYSTEM", r"'<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n'"
            )
        ),
        "mistral": ChatTemplate(
            _INSTRUCTIONS.replace("EACH", "false").replace(
                "SYSTEM", r"messages[0].content + '\n\n'"
            )
        ),
        "llama-3-instruct": ChatTemplate(
            _template_from_turn("<|start_header_id|>{}<|end_header_id|>\n\n@<|eot_id|>"),
            "<|eot_id|>",
        ),
        "gemma-it": ChatTemplate(
            _template_from_turns(
                _GEMMA_USER, _GEMMA_USER, "<start_of_turn>model\n@<end_of_turn>\n"
            ),
            "<end_of_turn>",
        ),
        "vicuna_v1.1": ChatTemplate(
            _template_from_turns("@ ", "USER: @ ", "ASSISTANT: @$"), "USER:"
        ),
        "yi-vl": ChatTemplate(
            _template_from_turns("@\n\n", "### Human: @\n", "### Assistant: @\n", bos=False),
            "\n###",
        ),
        "alpaca": ChatTemplate(
            _template_from_turns("@\n\n", "### Instruction:\n@\n\n", "### Response:\n@\n\n"),
            "\n\n### Instruction:",
        ),
    }
)

# What comes before the prompt, before the suffix, and after it.
COMPLETION_TEMPLATES: Mapping[str, tuple[str, str, str]] = MappingProxyType(
    {
        "qwen_coder": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        "star_coder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        "deepseek_coder": (
            "<\uff5cfim\u2581begin\uff5c>",
            "<\uff5cfim\u2581hole\uff5c>",
            "<\uff5cfim\u2581end\uff5c>",
        ),
    }
)
