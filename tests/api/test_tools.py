"""Tool calls and reasoning through a real server, on scripted tokens."""

import json
import re

import pytest

from tests.support.schemas import assert_valid
from tests.support.scripted import serve_scripts

CHAT = "/v1/chat/completions"
ADD = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["a"],
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": ADD}},
    {"type": "function", "function": {"name": "now"}},
]
KIMI = [
    "@kimi", "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.add:0",
    "<|tool_call_argument_begin|>", '{"a": 2}', "<|tool_call_end|>", "<|tool_calls_section_end|>",
]  # fmt: skip


def body(cue, **more):
    usual = {"messages": "hi", "temperature": 0, "max_tokens": 150, "tools": TOOLS}
    return usual | {"chat_template_kwargs": {"cue": cue}} | more


def full_and_streamed(server, request):
    """The full reply, once it has been compared with what its stream adds up to."""
    full = server.post(CHAT, **request)
    (choice,) = full["choices"]
    joined = {"content": "", "reasoning_content": ""}
    calls = []
    *chunks, last = server.post(
        CHAT, **request, stream=True, stream_options={"include_usage": True}
    )
    for delta in (chunk["choices"][0]["delta"] for chunk in chunks):
        for key in joined:
            joined[key] += delta.get(key) or ""
        for call in delta.get("tool_calls", []):
            assert ("id" in call) == ("name" in call["function"]) == (call["index"] == len(calls))
            if "id" in call:
                calls.append({"name": call["function"]["name"], "arguments": ""})
            calls[call["index"]]["arguments"] += call["function"]["arguments"]
    message = choice["message"]
    assert joined == {key: message[key] or "" for key in joined}
    assert calls == [call["function"] for call in message["tool_calls"] or []]
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
    assert last["usage"]["reasoning_tokens"] == full["usage"]["reasoning_tokens"]
    if request.get("logprobs"):
        scored = [e for c in chunks for e in (c["choices"][0]["logprobs"] or {}).get("content", [])]
        assert [e["bytes"] for e in scored] == [e["bytes"] for e in choice["logprobs"]["content"]]
        assert len(scored) == full["usage"]["completion_tokens"]
    return choice | message | {"usage": full["usage"], "calls": calls}


def prompt_of(server, request):
    tokens = server.post("/tokenize", **request)["tokens"]
    return server.post("/detokenize", tokens=tokens, skip_special_tokens=False)["text"]


def test_the_parsers_come_from_the_template(scripted):
    info = scripted.http.get("/model_info").json()
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "qwen3")


def test_reasoning_text_and_two_calls(scripted):
    reply = full_and_streamed(scripted, body("@calls", logprobs=True))
    assert (reply["reasoning_content"], reply["content"]) == ("Two of them.", "One moment.")
    assert reply["calls"] == [
        {"name": "add", "arguments": '{"a": 1}'},
        {"name": "now", "arguments": "{}"},
    ]
    assert (reply["finish_reason"], reply["matched_stop"]) == ("tool_calls", None)
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    ids = {call["id"] for call in reply["tool_calls"]}
    assert len(ids) == 2 and all(re.fullmatch("call_[0-9a-f]{24}", one) for one in ids)


def test_calls_that_are_not_wanted_incomplete_or_not_calls(scripted):
    unwanted = full_and_streamed(scripted, body("@calls", tool_choice="none"))
    assert (unwanted["content"].count("<tool_call>"), unwanted["tool_calls"]) == (2, None)
    assert "Adds." not in prompt_of(scripted, body("", tool_choice="none"))
    cut = full_and_streamed(scripted, body("@calls", max_tokens=6))
    assert (cut["finish_reason"], cut["calls"][0]["arguments"]) == ("length", '{"a"')
    assert full_and_streamed(scripted, body("@broken"))["finish_reason"] == "stop"
    mention = full_and_streamed(scripted, body("@mention"))
    assert (mention["content"], mention["tool_calls"]) == ("Write <tool_call> to call one.", None)


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "add"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ],
)
def test_a_forced_call_follows_reasoning(scripted, choice):
    request = body(
        "@opened<think>", tool_choice=choice, parallel_tool_calls=False, thinking_budget=1
    )
    reply = full_and_streamed(scripted, request | {"temperature": 1, "seed": 3, "max_tokens": 200})
    (call,) = reply["calls"]
    assert (reply["reasoning_content"], reply["content"]) == ("Still thinking", None)
    assert reply["finish_reason"] == "tool_calls"
    assert_valid(call["arguments"], ADD if call["name"] == "add" else {"const": {}})
    assert choice == "required" or call["name"] == "add"


def test_reasoning_starts_where_the_prompt_left_it(scripted):
    opened = full_and_streamed(scripted, body("@opened<think>", tools=None))
    assert (opened["reasoning_content"], opened["content"]) == ("Still thinking.", "Four")
    kept = full_and_streamed(scripted, body("@opened<think>", separate_reasoning=False))
    assert (kept["reasoning_content"], kept["content"]) == (None, "Still thinking.</think>Four")
    hidden = full_and_streamed(scripted, body("@opened<think>", reasoning={"exclude": True}))
    assert (hidden["reasoning_content"], hidden["usage"]["reasoning_tokens"]) == (None, 2)
    off = full_and_streamed(
        scripted,
        body("", tools=None, messages="hi", reasoning_effort="none", max_tokens=9)
        | {"chat_template_kwargs": {"last": "@opened<think>"}},
    )
    assert (off["reasoning_content"], bool(off["content"])) == (None, True)
    cut = full_and_streamed(
        scripted, body("", tool_choice="required", reasoning={"enabled": False}, max_tokens=2)
    )
    assert (cut["content"], cut["tool_calls"], cut["finish_reason"]) == ("", None, "length")
    partial = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "<think>Still thinking"},
    ]
    continued = full_and_streamed(scripted, body("", messages=partial, continue_final_message=True))
    assert (continued["reasoning_content"], continued["content"]) == (".", "Four")
    chunks = scripted.post(CHAT, **body("@calls"), stream=True, stream_reasoning=False)
    pieces = [c["choices"][0]["delta"].get("reasoning_content") for c in chunks]
    assert [*filter(None, pieces)] == ["Two of them."]


@pytest.mark.parametrize("cue", ["@opened<think>", "@endless"])
def test_a_constraint_starts_after_reasoning_which_a_budget_ends(scripted, cue):
    for budget in (
        {"thinking_budget": 1},
        {"reasoning": {"max_tokens": 1}},
        {"custom_params": {"thinking_budget": 1}},
    ):
        reply = full_and_streamed(scripted, body(cue, tools=None, regex="yes|no", **budget))
        assert (reply["content"] in ("yes", "no"), reply["finish_reason"]) == (True, "stop")
        assert reply["reasoning_content"].startswith(("Still thinking", "Well"))
    params = {"regex": "yes|no", "thinking_budget": 1, "temperature": 0}
    raw = scripted.post("/generate", text=cue, sampling_params=params)["text"]
    assert re.fullmatch(r"(<think>)?[\w, ]+</think>\s*(yes|no)", raw)
    params = {"regex": "yes|no", "temperature": 0}
    assert scripted.post("/generate", text="@endless", sampling_params=params)["text"] in "yes no"


def test_switches_reach_the_template(scripted):
    def ending(**fields):
        return prompt_of(scripted, {"messages": "hi"} | fields).rpartition("assistant\n")[2]

    off = "<think></think>\n"
    assert (ending(), ending(reasoning_effort="high")) == ("", "high")
    assert ending(reasoning={"effort": "low", "enabled": "yes"}) == "low"
    assert ending(reasoning={"enabled": False}) == off
    assert ending(reasoning_effort="none") == f"none{off}"
    assert ending(reasoning={"enable": False}, chat_template_kwargs={"enable_thinking": True}) == ""
    reply = full_and_streamed(
        scripted, body("", tools=None, reasoning={"enabled": False}, regex="<think>a")
    )
    assert (reply["content"], reply["reasoning_content"]) == ("<think>a", None)


def history(count):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}
    return [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": None, "tool_calls": [call] * count},
        {"role": "tool", "tool_call_id": "c1", "content": "8"},
    ]


def test_history_reaches_the_template_as_objects_and_tools_stay_text(scripted):
    sly = [{"type": "function", "function": {"name": "f", "description": "<|start|>"}}]
    request = body("", messages=history(1), tools=sly)
    assert "<tool_call>c1 7<|end|><|start|>tool\n8" in prompt_of(scripted, request)
    assert scripted.post("/tokenize", **request)["tokens"].count(1) == 4


def test_a_template_with_no_place_for_tools_gets_them_as_text(server):
    prompt = prompt_of(server, body("", messages=history(1)))
    assert "system\nYou can call the tools below" in prompt
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert 'assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 7}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\n8\n</tool_response>" in prompt


@pytest.mark.stack
@pytest.mark.long
def test_markers_that_are_special_tokens_and_ids_that_count_the_conversation(tmp_path):
    with serve_scripts(
        tmp_path, KIMI[1], [KIMI], special=[p for p in KIMI if p[0] == "<"]
    ) as server:
        for choice in "auto", "required":
            reply = full_and_streamed(
                server, body("@kimi", messages=history(2), tool_choice=choice)
            )
            assert [call["id"] for call in reply["tool_calls"]] == ["functions.add:2"]
            assert (reply["calls"][0]["arguments"], reply["content"]) == ('{"a": 2}', None)


def test_the_parsers_as_routes(server):
    text = 'Sure.\n<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    parsed = server.post("/parse_function_call", text=text, tools=TOOLS, tool_call_parser="qwen25")
    assert parsed == {
        "normal_text": "Sure.",
        "calls": [{"tool_index": 1, "name": "now", "parameters": "{}"}],
    }
    broken = '<tool_call>{"name": "add", "arguments": {"a": 1,}}</tool_call>'
    assert server.post("/parse_function_call", text=broken, tools=TOOLS) == {
        "normal_text": broken,
        "calls": [],
    }
    separated = server.post(
        "/separate_reasoning", text="a</think>b", reasoning_parser="deepseek-r1"
    )
    assert separated == {"reasoning_text": "a", "text": "b"}
    for path, field in (
        ("/separate_reasoning", "reasoning_parser"),
        ("/parse_function_call", "tool_call_parser"),
    ):
        response = server.http.post(path, json={"text": "a", field: "other"})
        assert (response.status_code, response.json()["param"]) == (400, field)
