"""The built-in chat templates, and how a conversation is adapted to other templates."""

import re
import shutil
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.api.openai.messages import Message
from appliance.frontend.inputs.conversation import ChatPromptBuilder, Conversation
from appliance.frontend.inputs.template_traits import TemplateTraits
from appliance.frontend.inputs.templates import CHAT_TEMPLATES
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.outputs.model_formats import ModelFormats
from appliance.frontend.startup.model import read_model

MESSAGES = [
    {"role": role, "content": text}
    for role, text in zip(["system", "user", "assistant", "user"], "SUAV", strict=True)
]
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
EXPECTED = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "llama-2": "<|bos|>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A<|end|><|bos|>[INST] V [/INST]",
    "mistral": "<|bos|>[INST] S\n\nU [/INST] A<|end|>[INST] V [/INST]",
    "llama-3-instruct": f"<|bos|>{HEADER('system')}S<|eot_id|>{HEADER('user')}U<|eot_id|>"
    f"{HEADER('assistant')}A<|eot_id|>{HEADER('user')}V<|eot_id|>{HEADER('assistant')}",
    "gemma-it": "<|bos|><start_of_turn>user\nS<end_of_turn>\n<start_of_turn>user\nU<end_of_turn>\n"
    "<start_of_turn>model\nA<end_of_turn>\n<start_of_turn>user\nV<end_of_turn>\n"
    "<start_of_turn>model\n",
    "vicuna_v1.1": "<|bos|>S USER: U ASSISTANT: A<|end|>USER: V ASSISTANT:",
    "yi-vl": "S\n\n### Human: U\n### Assistant: A\n### Human: V\n### Assistant:",
    "alpaca": "<|bos|>S\n\n### Instruction:\nU\n\n### Response:\nA\n\n"
    "### Instruction:\nV\n\n### Response:\n",
}
CALL = {"id": "call_0123456789", "function": {"name": "f", "arguments": {"a": 1}}}
HISTORY = [
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "tool_call_id": CALL["id"]},
]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def render(folder, conversation, **flags):
    model, text = read_model(str(folder), Settings(**flags))
    encoder = TextEncoder(text)
    ids = ChatPromptBuilder(text, encoder, ModelFormats(text, model, encoder.vocabulary)).prompt(
        conversation
    )
    return encoder.decode([ids], skip_special=False)[0]


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_built_in_templates(tiny, name):
    assert render(tiny, Conversation(MESSAGES), chat_template=name) == EXPECTED[name]


def test_parallel_calls_are_split_for_a_template_that_takes_one_a_turn(tiny, tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text(
        "{{ tools | length }}<tool_call>{% for m in messages %} {{ m.role }}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}{% endfor %}"
    )
    history = [HISTORY[0], HISTORY[1] | {"tool_calls": [CALL] * 2}, *HISTORY[2:] * 2]
    prompt = render(tiny, Conversation(history, TOOLS), chat_template=str(file))
    assert prompt == "1<tool_call> user assistant tool assistant tool"


def test_an_unknown_name_lists_the_known_ones(tiny):
    with pytest.raises(StartError, match="chatml, llama-2"):
        read_model(str(tiny), Settings(chat_template="chat-ml"))


def test_tokens_of_a_template_end_replies_and_choose_the_fill_in_the_middle_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    marks = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    tokenizer.add_tokens([*marks, "<|im_end|>"])
    tokenizer.save_pretrained(folder)
    model, text = read_model(str(folder), Settings(chat_template="chatml"))
    assert (text.fim_tokens, text.turn_end) == (marks, "")
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.end_ids


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # Its ids have nine characters.
            "{{ tools | length }}[TOOL_CALLS]{{ messages[1].tool_calls[0].id | length }}"
            "{{ messages[1].tool_calls[0].id == messages[2].tool_call_id }}",
            "1[TOOL_CALLS]9True",
        ),
        (  # It joins the arguments as text.
            "{{ tools | length }}"
            "{{ '<tool_call>' + messages[1].tool_calls[0].function.arguments }}",
            '1<tool_call>{"a": 1}',
        ),
        (  # It has no system role, and no place for tools.
            "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
            "{{ messages[0].content[:18] }} {{ messages[0].content[-1] }} {{ messages[2].role }}",
            "You can call the t U user",
        ),
    ],
)
def test_templates_that_need_the_conversation_adapted(tiny, tmp_path, template, expected):
    file = tmp_path / "template.jinja"
    file.write_text(template)
    assert render(tiny, Conversation(HISTORY, TOOLS), chat_template=str(file)) == expected


TURN = "[{{ m.role }}:{{ m.content }}]"
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
OTHERS = "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"
LIMITED_TEMPLATES = {
    "drops later ones": FIRST_SYSTEM + OTHERS,
    "moves them to the start": "{% for m in messages if m.role == 'system' %}"
    "{{ m.content }}{% endfor %}" + OTHERS,
    "refuses later ones": FIRST_SYSTEM
    + "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"
    + OTHERS,
    "drops all": OTHERS,
}


def render_with(tiny, tmp_path, template, conversations, **flags):
    (tmp_path / "template.jinja").write_text(template)
    flags["chat_template"] = str(tmp_path / "template.jinja")
    return [render(tiny, conversation, **flags) for conversation in conversations]


@pytest.mark.parametrize("name", LIMITED_TEMPLATES)
def test_later_instructions_are_carried_and_keep_the_cached_prefix(tiny, tmp_path, name):
    roles = (
        "system developer user system assistant developer system user assistant system assistant"
    )
    messages = [{"role": role, "content": f"<{i}>"} for i, role in enumerate(roles.split())]
    turns = [Conversation(messages[:end]) for end in (4, 8, 10, 11)]
    prompts = render_with(tiny, tmp_path, LIMITED_TEMPLATES[name], turns)
    assert re.findall(r"<(\d+)>", prompts[-1]) == [str(index) for index in range(11)]
    assert re.findall(r"\[(\w+):", prompts[-1]) == ["user", "assistant"] * 3
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))


def test_a_template_that_shows_later_instructions_gets_them_as_they_are(tiny, tmp_path):
    template = "{% for m in messages %}" + TURN + "{% endfor %}"
    conversation = Conversation([*MESSAGES[1:3], MESSAGES[0]])
    assert render_with(tiny, tmp_path, template, [conversation]) == [
        "[user:U][assistant:A][system:S]"
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_under_the_key_that_the_template_reads(tiny, tmp_path, key):
    template = (
        "{{ tools | length }}<tool_call>{% for m in messages if m.tool_calls %}"
        "{% if m.content and m.KEY %}{{ raise_exception('not both') }}{% endif %}"
        "{{ m.KEY }}{% endfor %}"
    ).replace("KEY", key)
    sent = [HISTORY[1] | {"reasoning": "T", "content": text} for text in ("", "C")]
    turns = [Message.read(turn).for_template(str) for turn in sent]
    conversations = [Conversation([HISTORY[0], turn, HISTORY[2]], TOOLS) for turn in turns]
    assert render_with(tiny, tmp_path, template, conversations) == [
        "1<tool_call>T",
        "1<tool_call>T\n\nC",
    ]


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("", "[user:U][assistant:C][f][tool:R]"),
        (
            "{% if messages | selectattr('role', 'eq', 'assistant') | list | length > 2 %}"
            "{{ raise_exception('roles must alternate') }}{% endif %}",
            "[user:U][f][tool:<assistant>\nC\n</assistant>\n\nR]",
        ),
    ],
)
def test_text_before_a_call_is_kept_where_a_template_drops_it(tiny, tmp_path, check, expected):
    template = (
        "{% if tools %}{% endif %}{% for m in messages %}{% if m.tool_calls %}"
        "[{{ m.tool_calls[0].function.name }}]{% else %}" + TURN + "{% endif %}{% endfor %}"
    )
    conversation = Conversation([HISTORY[0], HISTORY[1] | {"content": "C"}, HISTORY[2]], TOOLS)
    flags = {"tool_call_parser": "hermes"}
    assert render_with(tiny, tmp_path, check + template, [conversation], **flags) == [expected]


def test_an_effort_becomes_the_nearest_that_the_template_knows(tiny, tmp_path):
    template = (
        "{% set effort = reasoning_effort | default('unset') %}{{ effort }}"
        "{% if effort not in ('unset', 'low', 'medium', 'xhigh') %}"
        "{{ raise_exception('no') }}{% endif %}"
    )
    nearest = {"none": "low", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    conversations = [
        Conversation(MESSAGES[1:2], variables={"reasoning_effort": e}) for e in nearest
    ]
    assert render_with(tiny, tmp_path, template, conversations) == [*nearest.values()]


def test_a_request_overrides_the_default_variables(tiny, tmp_path):
    conversations = [Conversation(MESSAGES[1:2], variables=given) for given in ({}, {"a": 3})]
    defaults = {"default_chat_template_kwargs": {"a": 1, "b": 2}}
    assert render_with(tiny, tmp_path, "{{ a }}{{ b }}", conversations, **defaults) == ["12", "32"]
    with pytest.raises(StartError, match="--default-chat-template-kwargs"):
        read_model(str(tiny), Settings(default_chat_template_kwargs={"messages": []}))


def calls_template(call, *, with_tools=True):
    return (
        "{{ tools | length }}" * with_tools
        + "{% for m in messages %}"
        + TURN
        + "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        + call.replace("NAME", "{{ f.name }}").replace("JSON", "{{ f.arguments | tojson }}")
        + "{% endfor %}{% endfor %}"
    )


def test_a_template_with_calls_and_no_place_for_tools_keeps_its_own_format(tiny, tmp_path):
    template = calls_template("[TOOL_CALLS]NAME[ARGS]JSON", with_tools=False)
    (prompt,) = render_with(tiny, tmp_path, template, [Conversation(HISTORY, TOOLS)])
    description, history = prompt.split("[user:U]")
    assert '{"name": "f"}' in description and "[TOOL_CALLS]" in description
    assert history == '[assistant:][TOOL_CALLS]f[ARGS]{"a": 1}[tool:R]'


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('<tool_call>{"name": "NAME", "arguments": JSON}</tool_call>', "hermes"),
        ("{# <tool_call> #}[TOOL_CALLS]NAME[ARGS]JSON", "mistral"),
        ("<tool_call>NAME!JSON</tool_call>", None),
    ],
)
def test_a_format_is_chosen_only_if_it_reads_the_templates_calls(
    tiny, tmp_path, call, expected, caplog
):
    (tmp_path / "template.jinja").write_text(calls_template(call))
    _, text = read_model(str(tiny), Settings(chat_template=str(tmp_path / "template.jinja")))
    assert (None if text.tool_call_warning else text.tool_format) == expected
    assert ("No parser reads the tool calls" in caplog.text) == (expected is None)


def test_text_before_a_call_is_kept_where_a_later_answer_would_drop_it(tiny, tmp_path):
    template = (
        "{% if tools %}{% endif %}{% for m in messages %}{% if m.tool_calls %}"
        "[{{ m.tool_calls[0].function.name }}{{ m.content if loop.revindex < 3 }}]"
        "{% else %}" + TURN + "{% endif %}{% endfor %}"
    )
    messages = [HISTORY[0], HISTORY[1] | {"content": "C"}, HISTORY[2], *MESSAGES[2:]]
    flags = {"tool_call_parser": "hermes"}
    (prompt,) = render_with(tiny, tmp_path, template, [Conversation(messages, TOOLS)], **flags)
    assert "\nC\n" in prompt


def test_the_effort_and_the_switch_go_by_the_names_that_the_template_reads(tiny, tmp_path):
    variables = {"reasoning_effort": "low", "enable_thinking": False}
    conversation = Conversation(MESSAGES[1:2], variables=variables)
    template = "{{ reasoning_strength }} {{ thinking_mode }}"
    assert render_with(tiny, tmp_path, template, [conversation]) == ["low disabled"]


def test_a_first_developer_message_becomes_the_system_message_that_is_shown(tiny, tmp_path):
    template = FIRST_SYSTEM + "{% for m in messages if m.role == 'user' %}" + TURN + "{% endfor %}"
    conversation = Conversation([{"role": "developer", "content": "D"}, *MESSAGES[:2]])
    assert render_with(tiny, tmp_path, template, [conversation]) == ["D\n\nS[user:U]"]


ALL_TURNS = (
    "{% if tools %}{% endif %}{% for m in messages %}{% if m.tool_calls %}"
    "[{{ m.tool_calls[0].function.name }}]{% else %}" + TURN + "{% endif %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if not loop.first and (m.role == 'assistant') == (loop.previtem.role == 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("check", "messages", "expected"),
    [
        ("", [*HISTORY[:2], MESSAGES[0], HISTORY[2]], "[user:U][f][tool:R][system:S]"),
        (ALTERNATING, [MESSAGES[1], MESSAGES[3]], "[user:U\n\nV]"),
        (ALTERNATING, [*HISTORY[:3], MESSAGES[3]], "[user:U][f][tool:R\n\n<user>\nV\n</user>]"),
    ],
)
def test_inputs_are_put_in_an_order_that_a_template_takes(
    tiny, tmp_path, check, messages, expected
):
    conversations = [Conversation(messages, TOOLS)]
    flags = {"tool_call_parser": "hermes"}
    assert render_with(tiny, tmp_path, check + ALL_TURNS, conversations, **flags) == [expected]


def test_text_before_a_call_that_got_no_result_joins_the_next_reply():
    messages = [HISTORY[1] | {"content": "C"}, MESSAGES[2]]
    adapted = TemplateTraits(text_before_calls="first result").adapt_messages(messages)
    assert [message["content"] for message in adapted] == ["", "C\n\nA"]
