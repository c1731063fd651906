"""What coding agents and their SDKs send, and what they look for in a reply."""

import json
import re
import time
from functools import partial
from itertools import islice
from typing import get_args

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseIncludable, ResponseStreamEvent
from pydantic import TypeAdapter

from appliance.frontend.api.anthropic.blocks import Turn
from appliance.frontend.api.responses.messages import as_messages
from appliance.frontend.api.responses.request import ResponsesRequest
from tests.support.media import data_url, image_file, random_image
from tests.support.models import CONTEXT, END
from tests.support.scripted import cue, named_events
from tests.support.server import KEY, bearer

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
FUNCTIONS = [{"type": "function", "name": name} for name in ("add", "now")]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
}
FILES = {"type": "namespace", "name": "files", "description": "Edits files.", "tools": [PATCH]}
LOGPROBS = "message.output_text.logprobs"
PATCH_TEXT = '*** A\n+b "c"'


def input_tokens(server, **body):
    return server.post(f"{RESPONSES}/input_tokens", **body)["input_tokens"]


def message_tokens(server, **body):
    return server.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"]


def test_a_custom_tool_in_a_namespace_is_called_in_its_own_shape(scripted):
    request = {"input": "hi", "tools": [FILES, {"type": "web_search"}], **cue("@patch")}
    reply = scripted.http.post(RESPONSES, json=request)
    assert reply.headers["x-ignored-fields"] == "tools.web_search"
    assert "x-unenforced-keywords" not in reply.headers
    assert reply.json()["tools"][0]["tools"][0]["format"] == PATCH["format"]
    assert "UserWarning" not in scripted.log  # It would quote the tools.
    (call,) = Response.model_validate(reply.json()).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        PATCH_TEXT,
    )
    events = named_events(scripted, RESPONSES, **request)
    parsed = [*map(TypeAdapter(ResponseStreamEvent).validate_python, events)][2:-1]
    assert [event.type.removeprefix("response.") for event in parsed] == [
        "output_item.added",
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
        "output_item.done",
    ]
    assert (parsed[0].item.input, parsed[1].delta, parsed[2].input) == ("", PATCH_TEXT, PATCH_TEXT)

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    sent_back = input_tokens(scripted, input=[*HI, *reply.json()["output"], output], tools=[FILES])
    continued = input_tokens(
        scripted, input=[output], tools=[FILES], previous_response_id=reply.json()["id"]
    )
    assert sent_back == continued > input_tokens(scripted, input=HI, tools=[FILES])


def test_tools_that_an_item_adds_are_offered_from_then_on(scripted):
    added = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    expected = input_tokens(scripted, input=HI, tools=[FILES])
    for item in added, {"type": "tool_search_output", "tools": [FILES]}:
        assert input_tokens(scripted, input=[item, *HI]) == expected
    assert input_tokens(scripted, input=[added, *HI], tools=[FILES]) == expected
    first = scripted.post(RESPONSES, input=[added, *HI], **cue("@patch"))
    second = scripted.post(RESPONSES, input="on", previous_response_id=first["id"], **cue("@patch"))
    assert [reply["output"][0]["input"] for reply in (first, second)] == [PATCH_TEXT] * 2


def test_a_history_that_began_on_openais_servers_is_accepted(scripted):
    def tokens(*items, **fields):
        return input_tokens(scripted, input=[*HI, *items], **fields)

    search = {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "q"}}
    reply = scripted.http.post(f"{RESPONSES}/input_tokens", json={"input": [*HI, search]})
    assert reply.json()["input_tokens"] == tokens()
    assert reply.headers["x-ignored-fields"] == "input.web_search_call"

    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": "ls -l"}'}
    output = {"type": "function_call_output", "call_id": "c", "output": "Done"}
    for kind, field in ("local_shell", "action"), ("shell", "action"), ("apply_patch", "operation"):
        built_in = {"type": f"{kind}_call", "call_id": "c", field: {"a": "ls -l"}}
        assert tokens(built_in, output | {"type": f"{kind}_call_output"}) == tokens(call, output)
    assert tokens(output | {"call_id": None}) == tokens({"role": "user", "content": "Done"})
    assert tokens({"type": "current_time_reminder", "id": "t", "current_time": "9:00"}) == tokens(
        {"role": "developer", "content": "The time is 9:00."}
    )
    update = {"type": "configuration_update", "reasoning": {"effort": "minimal"}}
    low = {"reasoning": {"effort": "low"}}
    assert tokens(update, **low) == tokens(reasoning=update["reasoning"]) != tokens(**low)
    assert tokens(include=[*get_args(ResponseIncludable)]) == tokens()


def test_a_hosted_tool_may_be_allowed_but_not_demanded(scripted):
    def send(mode, *allowed):
        choice = {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [{"type": "web_search"}, *allowed],
        }
        body = {"input": "hi", "tools": [FILES], "tool_choice": choice, **cue("@patch")}
        return scripted.http.post(RESPONSES, json=body)

    patch = {"type": "custom", "namespace": "files", "name": "patch"}
    assert send("auto", patch).json()["output"][0]["type"] == "custom_tool_call"
    assert send("auto").json()["output"][0]["type"] == "message"
    assert send("required").status_code == 400


def test_reasoning_that_comes_back_only_as_a_summary_is_kept():
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    (given,) = ResponsesRequest.read({"input": [item]}).input
    assert as_messages([given.item()])[0]["reasoning_content"] == "Hm."


def streamed_logprobs(server, **request):
    """The text part of a stream's response, whose events must all agree on the logprobs."""
    events = named_events(server, RESPONSES, **request)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    deltas = [e for e in events if e["type"] == "response.output_text.delta"]
    (done,) = (e for e in events if e["type"] == "response.output_text.done")
    (message,) = (item for item in events[-1]["response"]["output"] if item["type"] == "message")
    logprobs = message["content"][0]["logprobs"]
    assert (
        [entry for delta in deltas for entry in delta["logprobs"]] == done["logprobs"] == logprobs
    )
    return logprobs


def test_a_responses_logprobs_are_those_of_chat(server):
    request = {"temperature": 0, "ignore_eos": True, "max_tokens": 120, "top_logprobs": 20}
    (choice,) = server.post(CHAT, messages=HI, logprobs=True, **request)["choices"]
    expected = choice["logprobs"]["content"]
    reply = server.post(RESPONSES, input=HI, include=[LOGPROBS], **request)
    assert Response.model_validate(reply).top_logprobs == 20
    assert server.http.get(f"{RESPONSES}/{reply['id']}").json() == reply
    whole = reply["output"][0]["content"][0]["logprobs"]
    for found in whole, streamed_logprobs(server, input=HI, **request):
        assert [entry["bytes"] for entry in found] == [entry["bytes"] for entry in expected]
        for entry, other in zip(found, expected, strict=True):
            values = [each["logprob"] for each in (other, *other["top_logprobs"])]
            assert [each["logprob"] for each in (entry, *entry["top_logprobs"])] == pytest.approx(
                values, abs=1e-4
            )


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("@calls", ["ink>\n\nOne moment.\n<tool"]),
        ("@opened<think>", [".</think>Four"]),
        ("@mention", ["Write <tool_call>", " to call one."]),
    ],
)
def test_logprobs_cover_the_text_and_not_the_reasoning_the_calls_or_the_end(scripted, name, tokens):
    request = {"input": "hi", "tools": FUNCTIONS, "include": [LOGPROBS], **cue(name)}
    output = scripted.post(RESPONSES, **request)["output"]
    (message,) = (item for item in output if item["type"] == "message")
    for logprobs in message["content"][0]["logprobs"], streamed_logprobs(scripted, **request):
        assert [entry["token"] for entry in logprobs] == tokens


def lark_tool(definition):
    return FILES | {"tools": [PATCH | {"format": PATCH["format"] | {"definition": definition}}]}


def test_a_custom_tools_lark_grammar_is_enforced_reported_or_refused(scripted):
    def send(definition, **more):
        body = {"input": "hi", "tools": [lark_tool(definition)], **cue("@patch"), **more}
        return scripted.http.post(RESPONSES, json=body)

    other = 'start: "*** A" LF "+\\"z\\""\n%import common.LF'
    for choice in "auto", {"type": "custom", "namespace": "files", "name": "patch"}:
        reply = send(other, tool_choice=choice, logit_bias={END: 5})
        assert reply.json()["output"][0]["input"] == '*** A\n+"z"'
    reply = send('start: x "!"\nx[lazy]: /.*/')
    assert reply.headers["x-unenforced-keywords"] == "lark"
    assert reply.json()["output"][0]["input"] == PATCH_TEXT
    reply = send("start: missing")
    assert reply.status_code == 400
    assert "not a valid Lark grammar: 'missing' is not defined" in reply.text


def test_chat_calls_a_custom_tool_in_its_own_shape(scripted):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.+/s"}}
    tool = {"type": "custom", "custom": {"name": "files__patch", "format": grammar}}
    named = {"type": "custom", "custom": {"name": "files__patch"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    request = {"messages": HI, "tools": [tool], **cue("@patch")}
    expected = {"name": "files__patch", "input": PATCH_TEXT}
    for tool_choice in "auto", allowed:
        reply = scripted.post(CHAT, **request, tool_choice=tool_choice)
        (choice,) = ChatCompletion.model_validate(reply).choices
        (call,) = choice.message.tool_calls
        assert (call.type, call.custom.model_dump()) == ("custom", expected)
        assert choice.finish_reason == "tool_calls"
    forced = scripted.post(CHAT, **request, tool_choice=named, max_tokens=100)
    assert forced["choices"][0]["message"]["tool_calls"][0]["type"] == "custom"

    def counted(call):
        output = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
        messages = [*HI, {"role": "assistant", "tool_calls": [call]}, output]
        return scripted.post("/tokenize", messages=messages, tools=[tool])["tokens"]

    function = {"name": "files__patch", "arguments": json.dumps({"input": PATCH_TEXT})}
    assert counted(call.model_dump()) == counted({"id": call.id, "function": function})
    for field, bad in {
        "tools.0.custom": {"tools": [{"type": "custom"}]},
        "tools.0.function.name": {"tools": [{"function": {"name": "a b"}}]},
        "messages.0.tool_calls.0.custom.input": {
            "messages": [{"role": "assistant", "tool_calls": [named]}]
        },
    }.items():
        assert scripted.http.post(CHAT, json=request | bad).json()["param"] == field


def test_a_chat_stream_has_custom_calls_beside_functions(scripted):
    tools = [{"type": "custom", "custom": {"name": "add"}}, {"function": {"name": "now"}}]
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key=KEY)

    def streamed(tools, name):
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            model="default", messages=HI, tools=tools, stream=True, extra_body=cue(name)
        ):
            state.handle_chunk(chunk)
        calls = state.current_completion_snapshot.choices[0].message.tool_calls
        return [(call.type, call.to_dict(warnings=False)[call.type]) for call in calls]

    assert streamed(tools, "@calls") == [
        ("custom", {"name": "add", "input": '{"a": 1}'}),
        ("function", {"name": "now", "arguments": "{}", "parsed_arguments": None}),
    ]
    assert streamed([{"type": "custom", "custom": {"name": "files__patch"}}], "@patch") == [
        ("custom", {"name": "files__patch", "input": PATCH_TEXT})
    ]


def test_a_custom_tools_regex_is_enforced(scripted):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|x"}}
    request = {"tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}}
    reply = scripted.post(
        RESPONSES, input="hi", temperature=0, reasoning={"effort": "none"}, **request
    )
    (call,) = reply["output"]
    assert re.fullmatch("[0-9]{3}|x", call["input"])


def test_references_stand_for_the_output_items_of_the_same_tenant(scripted):
    output = scripted.post(RESPONSES, input="hi", tools=FUNCTIONS, **cue("@calls"))["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    del references[1]["type"]
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "2"}
        for item in output[2:]
    ]
    expected = input_tokens(scripted, input=[*HI, *output, *results])
    assert input_tokens(scripted, input=[*HI, *references, *results]) == expected
    stored = scripted.post(RESPONSES, input=[*HI, *references, *results], max_output_tokens=1)
    listed = scripted.http.get(f"{RESPONSES}/{stored['id']}/input_items?order=asc").json()["data"]
    assert listed[1:5] == output

    other = {"authorization": f"Bearer {scripted.new_key()['secret']}"}
    for items, headers, status in (
        (references, other, 404),
        ([{"id": "x"}], {}, 404),
        (references * 2, {}, 400),
    ):
        assert (
            scripted.http.post(RESPONSES, json={"input": items}, headers=headers).status_code
            == status
        )


def test_an_image_in_a_calls_output_reaches_the_model(server):
    image = {"type": "input_image", "image_url": data_url(image_file(random_image(9, 9)))}
    call = {"type": "function_call", "call_id": "c", "name": "see", "arguments": "{}"}
    items = [*HI, call, {"type": "function_call_output", "call_id": "c", "output": [image]}]
    assert "this model takes no image" in server.http.post(RESPONSES, json={"input": items}).text


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"a": "Os', "Os"), ('{"a": 17, "b', "17"), ("[1]", ""), ("not json", "")],
)
def test_arguments_that_were_cut_off_or_are_no_object_are_accepted(scripted, arguments, shown):
    call = {"id": "c", "function": {"name": "add", "arguments": arguments}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}]
    tokens = scripted.post("/tokenize", messages=messages)["tokens"]
    text = scripted.post("/detokenize", tokens=tokens, skip_special_tokens=False)["text"]
    assert f"<tool_call>c {shown}<|end|>" in text


@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT], ids=["counted", "not counted"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/generate"])
def test_an_overflow_has_the_phrases_that_clients_match(server, path, length):
    text = "x " * length
    field = {RESPONSES: "input", "/v1/completions": "prompt", "/generate": "text"}.get(path)
    body = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    reply = server.http.post(path, json=body)
    error = reply.json()["error"]
    assert reply.status_code == 400
    assert "this model's maximum context length is" in error["message"]
    assert "prompt is too long" in error["message"]
    assert path == MESSAGES or error["code"] == "context_length_exceeded"
    if length == CONTEXT:
        assert re.search(rf"prompt is too long: \d+ tokens > {CONTEXT} maximum", error["message"])


def test_chat_and_responses_clamp_an_output_limit_that_does_not_fit(server):
    messages = [{"role": "user", "content": "x " * 200}]
    for field in "max_tokens", "max_completion_tokens":
        reply = server.post(CHAT, messages=messages, ignore_eos=True, **{field: 32_000})
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["total_tokens"] == CONTEXT
    reply = server.post(RESPONSES, input=messages, ignore_eos=True, max_output_tokens=32_000)
    assert (reply["status"], reply["usage"]["total_tokens"]) == ("incomplete", CONTEXT)


def test_messages_clamps_max_tokens_and_says_that_the_context_ended(server):
    request = {"messages": [{"role": "user", "content": "x " * 200}], "ignore_eos": True}
    room = CONTEXT - message_tokens(server, **request)
    for max_tokens, reason in (32_000, "model_context_window_exceeded"), (room, "max_tokens"):
        reply = server.post(MESSAGES, max_tokens=max_tokens, **request)
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (reason, room)


def test_the_billing_header_is_left_out_of_the_prompt(server):
    rules = "Be brief. " * 20

    def system(*texts):
        return [{"type": "text", "text": text} for text in texts]

    header = "x-anthropic-billing-header: cc_version=2; cch={};".format
    server.post(MESSAGES, system=system(header("a1"), rules), messages=HI, max_tokens=1)
    for each in system(header("b2"), rules), f"{header('c3')}\n{rules}", rules:
        assert (
            server.post(MESSAGES, system=each, messages=HI, max_tokens=1)["usage"]["input_tokens"]
            == 1
        )


def test_documents_search_results_and_tool_references_are_shown_as_text(server):
    def tokens(*blocks):
        return message_tokens(server, messages=[{"role": "user", "content": [*blocks]}])

    def text(*lines):
        return {"type": "text", "text": "\n".join(lines)}

    source = {"type": "text", "media_type": "text/plain", "data": "The quick fox"}
    document = {"type": "document", "source": source, "title": "Foxes"}
    nested = document | {"source": {"type": "content", "content": [text("The quick fox")]}}
    assert (
        tokens(document)
        == tokens(nested)
        == tokens(text("<document>", "Foxes", "The quick fox", "</document>"))
    )
    found = {"type": "search_result", "source": "a.txt", "title": "A", "content": [text("Dogs")]}
    assert tokens(found) == tokens(
        text("<search_result>", "A", "a.txt", "Dogs", "</search_result>")
    )
    assert tokens({"type": "tool_reference", "tool_name": "add"}) == tokens(
        text("The tool add can be called.")
    )
    pdf = document | {"source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    refusal = server.http.post(MESSAGES, json={"messages": [{"role": "user", "content": [pdf]}]})
    assert (refusal.status_code, "PDF" in refusal.text) == (400, True)


def test_a_history_that_began_on_anthropics_servers_is_accepted(server):
    def tokens(*blocks, **fields):
        turns = [*HI, {"role": "assistant", "content": [*blocks]}, *HI]
        return message_tokens(server, messages=turns, **fields)

    text = {"type": "text", "text": "Foxes run."}
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    summary = {"type": "compaction", "content": "Foxes run."}
    assert tokens(use, result, text) == tokens(summary) == tokens(text) > tokens()
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert tokens(text, tools=[search]) == tokens(text)
    for display in "updates", "titles":
        assert tokens(text, thinking={"type": "adaptive", "display": display}) == tokens(text)


def test_system_messages_change_the_tools_and_may_be_cleared(scripted):
    def tokens(*turns, **fields):
        return message_tokens(scripted, messages=[*HI, *turns], **fields)

    def system(content, **fields):
        return {"role": "system", "content": content, **fields}

    tool = {"name": "add", "input_schema": {"type": "object"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}}
    assert tokens(system([addition])) == tokens(system("The tool add can be called."), tools=[tool])
    assert tokens(system([removal]), tools=[tool]) == tokens(
        system("The tool add can no longer be called.")
    )
    passing = system("Be brief.", clear_at="next_user_message")
    assert tokens(passing) == tokens(system("Be brief."))
    assert tokens(passing, *HI) == tokens(*HI)
    assert tokens({"role": "system", "output_config": {"effort": "low"}}) == tokens()


@pytest.mark.parametrize("kind", ["adaptive", "between_tools"])
def test_omitted_thinking_comes_back_through_its_signature(scripted, kind):
    request = {"messages": HI, "thinking": {"type": kind, "display": "omitted"}, **cue("@calls")}
    block = scripted.post(MESSAGES, **request)["content"][0]
    assert (block["type"], block["thinking"]) == ("thinking", "")
    events = named_events(scripted, MESSAGES, **request)
    deltas = [e["delta"] for e in events if e["type"] == "content_block_delta" and e["index"] == 0]
    assert deltas == [{"type": "signature_delta", "signature": block["signature"]}]
    assert events[1]["content_block"] == {"type": "thinking", "thinking": "", "signature": ""}
    (message,) = Turn.read({"role": "assistant", "content": [block]}).as_messages()
    assert message["reasoning_content"] == "Two of them."


def test_anthropics_sdk_reads_the_list_of_models(server):
    page = server.http.get("/v1/models").json()
    model = anthropic.types.ModelInfo.model_validate(page["data"][0])
    assert (model.max_input_tokens, page["has_more"], page["first_id"]) == (
        CONTEXT,
        False,
        model.id,
    )


@pytest.mark.long
def test_a_paused_stream_is_kept_alive_and_a_background_one_keeps_its_numbers(server):
    control = partial(server.http.post, headers=bearer(server.admin_key))
    control("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    body = {"input": "hi", "max_output_tokens": 2, "temperature": 0, "stream": True}
    try:
        with (
            server.http.stream("POST", RESPONSES, json=body, timeout=15) as plain,
            server.http.stream("POST", RESPONSES, json=body | {"background": True}) as background,
        ):
            streams = [plain.iter_lines(), background.iter_lines()]
            created = [*islice(streams[1], 2)][1]
            assert all(": wait" in lines for lines in streams)
            time.sleep(1)  # The background run's own keep-alive is due by now too.
            control("/continue_generation")
            for lines in streams:
                assert "event: response.incomplete" in lines
    finally:
        control("/continue_generation")
    response_id = json.loads(created.removeprefix("data: "))["response"]["id"]
    resumed = server.http.get(f"{RESPONSES}/{response_id}?stream=true&starting_after=4")
    assert re.findall(r'"sequence_number":(\d+)', resumed.text)[0] == "5"
