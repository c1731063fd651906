"""A conversation that is too long loses its oldest turns, and nothing else."""

import pytest

from appliance.frontend.api.openai.messages import Message
from appliance.frontend.api.openai.truncation import earliest_start
from tests.support.scripted import TEMPLATE
from tests.support.server import Server

CHAT, DROPPED = "/v1/chat/completions", "x-truncated-messages"
SYSTEM = {"role": "system", "content": "Be brief."}
LAST = {"role": "user", "content": "And now?"}


def user(text):
    return {"role": "user", "content": text}


def history(turns):
    pairs = [
        [user(f"Question {i}"), {"role": "assistant", "content": "Yes."}] for i in range(turns)
    ]
    return [message for pair in pairs for message in pair]


def call_and_result(name, result="8"):
    calls = [{"id": name, "function": {"name": "add", "arguments": {"a": 1}}}]
    answer = {"role": "tool", "tool_call_id": name, "content": result}
    return {"role": "assistant", "tool_calls": calls}, answer


@pytest.fixture(scope="module")
def truncating_server(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("cutting")
    template = home / "tools.jinja"
    template.write_text(TEMPLATE.replace("MARK", "<tool_call>"))
    with Server(tiny, home, "--allow-auto-truncate", "--chat-template", template) as server:
        yield server
        assert "Traceback" not in server.log


def tokens(server, messages):
    return server.post("/tokenize", messages=messages)["tokens"]


def chat(server, messages, **fields):
    """How many messages were dropped, and the prompt."""
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True} | fields
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return int(response.headers.get(DROPPED, 0)), response.json()["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("max_tokens", "reply_tokens"), [(1, 1), (100, 100), (9000, 256), (None, 128)]
)
def test_the_most_turns_that_leave_room_for_the_reply_are_kept(
    truncating_server, max_tokens, reply_tokens
):
    old = history(60)
    dropped, prompt = chat(
        truncating_server, [SYSTEM, *old, LAST], max_tokens=max_tokens, regex="a"
    )
    assert (dropped % 2, prompt) == (0, tokens(truncating_server, [SYSTEM, *old[dropped:], LAST]))
    assert (
        len(prompt)
        <= 512 - reply_tokens
        < len(tokens(truncating_server, [SYSTEM, *old[dropped - 2 :], LAST]))
    )
    assert (
        chat(truncating_server, [SYSTEM, *old[:4], LAST], max_tokens=max_tokens, regex="a")[0] == 0
    )


@pytest.mark.parametrize("stream", [False, True])
def test_every_chat_route_says_what_it_dropped(truncating_server, stream):
    messages = [SYSTEM, *history(60), LAST]
    dropped, _ = chat(truncating_server, messages)
    for path, body in [
        (CHAT, {"messages": messages}),
        ("/v1/responses", {"instructions": "Be brief.", "input": messages[1:]}),
        ("/v1/messages", {"system": "Be brief.", "messages": messages[1:]}),
    ]:
        body |= {"max_tokens": 1, "stream": stream}
        assert truncating_server.http.post(path, json=body).headers[DROPPED] == str(dropped), path


def test_a_tool_call_goes_with_its_results(truncating_server):
    call, result = call_and_result("c1")
    parted = [user("7" * 600), call, user("Hurry."), result]
    assert chat(truncating_server, [*parted, LAST]) == (4, tokens(truncating_server, [LAST]))
    rounds = [LAST, *call_and_result("c2"), *call_and_result("c3")]
    assert chat(truncating_server, [user("7" * 5_000_000), *rounds]) == (
        1,
        tokens(truncating_server, rounds),
    )


def test_a_last_turn_that_cannot_fit_is_refused_and_never_cut(truncating_server):
    use = {"type": "tool_use", "id": "c", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "7" * 600}
    blocks = [
        LAST,
        {"role": "assistant", "content": [use]},
        user([result, {"type": "text", "text": "?"}]),
    ]
    for path, body in [
        (CHAT, {"messages": [*history(3), user("7" * 600)]}),
        (CHAT, {"messages": [*history(3), user("7" * 5_000_000)]}),
        (CHAT, {"messages": [SYSTEM | {"content": "7" * 600}, *history(3), LAST]}),
        (CHAT, {"messages": [LAST, *call_and_result("c", "7" * 600)]}),
        (CHAT, {"input_ids": [5] * 600}),
        ("/v1/messages", {"messages": blocks}),
        ("/v1/score", {"query": "7" * 600, "items": ["a"], "label_token_ids": [5]}),
    ]:
        response = truncating_server.http.post(path, json=body)
        assert (response.status_code, "shorten it" in response.text) == (400, True), response.text
        assert "--allow-auto-truncate" not in response.text
    assert chat(truncating_server, [*history(3), user("7" * 480)], max_tokens=200)[0] == 6


def test_a_raw_prompt_keeps_its_start_and_says_so(truncating_server):
    body = {"prompt": ["7" * 5_000_000, "a"], "max_tokens": 1}
    response = truncating_server.http.post("/v1/completions", json=body)
    assert response.json()["usage"]["prompt_tokens"] == 511 + 2
    assert response.headers["x-truncated-prompts"] == "1"
    for count, header in (600, "1"), (5, None):
        reply = truncating_server.http.post(
            "/generate", json={"input_ids": [5] * count, "max_new_tokens": 1}
        )
        assert reply.headers.get("x-truncated-prompts") == header


def test_a_request_can_ask_for_it(server):
    body = {"input": [*history(60), LAST], "max_output_tokens": 400, "regex": "a"}
    assert server.http.post("/v1/responses", json=body).status_code == 400
    response = server.http.post("/v1/responses", json=body | {"truncation": "auto"})
    assert (response.json()["truncation"], int(response.headers[DROPPED]) > 0) == ("auto", True)


@pytest.mark.parametrize(("power", "max_renders"), [(1, 5), (6, 20)])
def test_the_conversation_is_rendered_only_a_few_times(power, max_renders):
    messages, counted = [Message(**user("a"))] * 16_384, []

    def count_tokens(start):
        counted.append(start)
        return (len(messages) - start) ** power

    assert earliest_start(messages, count_tokens, 5000**power) == len(messages) - 5000
    assert len(counted) <= max_renders
