"""Responses and Anthropic's Messages say what chat says, in their own shapes."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.schemas import assert_valid
from tests.support.scripted import cue, named_events

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ADD = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTIONS = [
    {"type": "function", "name": "add", "parameters": ADD},
    {"type": "function", "name": "now"},
]
TOOLS = [{"name": "add", "input_schema": ADD}, {"name": "now", "input_schema": {"type": "object"}}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
EVENT = TypeAdapter(ResponseStreamEvent)


def summary(response):
    return [
        (item["type"], item.get("arguments") or item["content"][0]["text"], item["status"])
        for item in response["output"]
    ]


def test_a_response_and_its_typed_events(scripted):
    request = {"input": "hi", "tools": FUNCTIONS, "metadata": {"k": "v"}, **cue("@calls")}
    full = scripted.post(RESPONSES, **request)
    events = named_events(scripted, RESPONSES, **request)
    Response.model_validate(full)
    assert summary(full) == summary(events[-1]["response"]) == [
        ("reasoning", "Two of them.", "completed"),
        ("message", "One moment.", "completed"),
        ("function_call", '{"a": 1}', "completed"),
        ("function_call", "{}", "completed"),
    ]  # fmt: skip
    assert full["usage"]["output_tokens_details"] == {"reasoning_tokens": 4}
    assert (full["status"], full["metadata"], full["store"]) == ("completed", {"k": "v"}, True)
    assert [EVENT.validate_python(e).sequence_number for e in events] == [*range(len(events))]
    kinds = [event["type"].removeprefix("response.") for event in events]
    prose = "content_part.added {0}.delta {0}.done content_part.done".format
    call = "function_call_arguments.delta function_call_arguments.done"
    insides = prose("reasoning_text"), prose("output_text"), call, call
    items = " ".join(f"output_item.added {inside} output_item.done" for inside in insides)
    expected = f"created in_progress {items} completed"
    assert [
        kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after
    ] == expected.split()
    for index, (_, text, _) in enumerate(summary(full)):
        assert (
            "".join(e["delta"] for e in events if "delta" in e and e["output_index"] == index)
            == text
        )
    done_items = [e["item"] for e in events if e["type"].endswith("item.done")]
    assert done_items == events[-1]["response"]["output"]
    cut = named_events(scripted, RESPONSES, **request, max_output_tokens=6)[-1]
    assert (cut["type"], summary(cut["response"])[-1][2]) == ("response.incomplete", "incomplete")
    assert cut["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_items_and_blocks_make_the_prompt_that_messages_do(scripted):
    call = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 7}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "8"},
    ]
    count = scripted.post(
        "/tokenize", messages=messages, tools=[{"function": {"name": "add", "parameters": ADD}}]
    )["count"]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": []},
        {
            "type": "function_call",
            "status": "incomplete",
            "call_id": "c0",
            "name": "add",
            "arguments": "{",
        },
        {"type": "message", "role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "8"},
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": FUNCTIONS[:1]}
    assert scripted.post(f"{RESPONSES}/input_tokens", **body)["input_tokens"] == count
    assert scripted.post(RESPONSES, **body, max_output_tokens=1)["usage"]["input_tokens"] == count
    turns = [
        {"role": "user", "content": "hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 7}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "8"}]},
    ]
    body = {
        "system": "Be brief.",
        "messages": turns,
        "tools": TOOLS[:1],
        "thinking": {"type": "adaptive"},
    }
    assert scripted.post(f"{MESSAGES}/count_tokens", **body) == {"input_tokens": count}
    usage = scripted.post(MESSAGES, **body, max_tokens=1)["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, count - 1)


def test_a_prompt_that_cannot_fit_is_still_counted(server):
    turns = [{"role": "user", "content": "word " * 9000}]
    assert server.post(f"{MESSAGES}/count_tokens", messages=turns)["input_tokens"] > 9000


def test_a_message_and_its_events(scripted):
    request = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 99, "tools": TOOLS}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 50}, **cue("@calls")}
    full = scripted.post(MESSAGES, **request)
    start, *events, delta, stop = named_events(scripted, MESSAGES, **request)
    values = [
        block.get("thinking") or block.get("text") or block["input"] for block in full["content"]
    ]
    assert values == ["Two of them.", "One moment.", {"a": 1}, {}]
    assert [e["type"] for e in (start, delta, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    assert full["stop_reason"] == delta["delta"]["stop_reason"] == "tool_use"
    assert full["usage"]["output_tokens"] == delta["usage"]["output_tokens"] == 9
    for index, (block, value) in enumerate(zip(full["content"], values, strict=True)):
        first, *deltas, last = (event for event in events if event["index"] == index)
        assert (first["content_block"]["type"], last["type"]) == (
            block["type"],
            "content_block_stop",
        )
        text = "".join(
            e["delta"].get(key, "") for e in deltas for key in ("text", "thinking", "partial_json")
        )
        assert value == (json.loads(text) if index > 1 else text)
    stopped = scripted.post(MESSAGES, **request | {"stop_sequences": ["moment"]})
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "moment")
    cut = scripted.post(MESSAGES, **request | {"max_tokens": 6})
    assert (cut["stop_reason"], cut["content"][-1]["input"]) == ("max_tokens", {})


def test_structured_text_and_forced_calls(server):
    form = {"type": "json_schema", "name": "flag", "schema": FLAG, "strict": True}
    assert_valid(summary(server.post(RESPONSES, input="hi", text={"format": form}))[0][1], FLAG)
    turns = [{"role": "user", "content": "hi"}]
    reply = server.post(MESSAGES, messages=turns, output_config={"format": form})
    assert reply["stop_reason"] == "end_turn"
    assert_valid(reply["content"][0]["text"], FLAG)
    prefilled = server.post(
        MESSAGES, messages=[*turns, {"role": "assistant", "content": "The"}], regex="x"
    )
    assert prefilled["content"] == [{"type": "text", "text": "x"}]
    forced = server.post(RESPONSES, input="hi", tools=FUNCTIONS[1:], tool_choice=FUNCTIONS[1])
    assert [item["name"] for item in forced["output"]] == ["now"]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice"),
        (RESPONSES, {"input": [{"type": "compaction", "id": "x"}]}, "compaction"),
        (
            RESPONSES,
            {"input": [{"type": "configuration_update", "tools": {"remove": [{}]}}]},
            "tools",
        ),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input_image",
        ),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            "call_id",
        ),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (RESPONSES, {"input": "x " * 600}, "input has"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"temperature": -1}, "temperature"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"truncation": "left"}, "truncation"),
        (RESPONSES, {"background": True, "store": False}, "background"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "w"}]},
            "web_search_20250305",
        ),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"stop_sequences": [5]}, "stop_sequences"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
    ],
)
def test_refusals_name_their_cause(server, path, fields, words):
    good = {"input": "hi", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    response = server.http.post(path, json=good | fields)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )
    assert words in response.json()["error"]["message"]
    assert path == RESPONSES or response.json()["type"] == "error"
