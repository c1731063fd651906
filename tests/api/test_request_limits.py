"""All of a caller's work counts against its limits, and what can be counted is counted first."""

import json
import socket

import httpx
import pytest

from tests.support.gateways import Scheduler, grpc_status
from tests.support.server import bearer, read_to_end, wait_for

TURNS = [{"role": "user", "content": "hi"}]
CALLS = {
    "/tokenize": {"prompt": "hi"},
    "/v1/detokenize": {"tokens": [5]},
    "/v1/messages/count_tokens": {"messages": TURNS},
    "/v1/responses/input_tokens": {"input": "hi"},
    "/parse_function_call": {"text": "hi"},
    "/separate_reasoning": {"text": "hi", "reasoning_parser": "qwen3"},
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 1},
    "/invocations": {"prompt": "hi", "max_tokens": 1},
}


def test_every_call_is_one_of_the_keys_requests(server):
    key = server.new_key(requests_per_minute=1)
    with Scheduler(server, key["secret"]) as scheduler:
        assert grpc_status(lambda: scheduler.generate([10**6]))[0] == "INVALID_ARGUMENT"
        assert grpc_status(lambda: scheduler.generate([5]))[0] == "RESOURCE_EXHAUSTED"
    for path, body in CALLS.items():
        headers = bearer(server.new_key(requests_per_minute=1)["secret"])
        first = server.http.post(path, json=body, headers=headers)
        assert (first.status_code, first.headers["x-ratelimit-remaining-requests"]) == (200, "0")
        unread = server.http.post(path, content=b"{", headers=headers)
        assert (unread.status_code, "requests a minute" in unread.text) == (429, True), path
    assert server.http.post("/abort_request", json={"rid": "x"}, headers=headers).is_success
    name = server.http.post("/open_session", json={}, headers=headers).json()
    assert server.http.post("/close_session", json={"session_id": name}, headers=headers).is_success


def test_a_call_counts_as_concurrent_from_its_headers_to_its_reply(server):
    key, url = server.new_key(max_concurrent=1, token_budget=100), httpx.URL(server.url)
    body = b'{"prompt": "hi"}'
    head = f"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key['secret']}\r\n"
    head += f"Connection: close\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    for disconnects in False, True:
        with socket.create_connection((url.host, url.port), timeout=60) as connection:
            connection.sendall(head.encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            assert server.generate(key).json()["param"] == "max_concurrent"
            if not disconnects:
                connection.sendall(body)
                assert read_to_end(connection).startswith("HTTP/1.1 200")
                assert server.generate(key).status_code == 200
    wait_for(lambda: server.generate(key).status_code == 200)
    assert server.usage(key)["prompt_tokens"] == 10  # Tokenizing spends none of the budget.


def many(item, count):
    return "[" + ",".join([json.dumps(item)] * count) + "]"


BLOCKS = many({"type": "text", "text": "a"}, 450_000)
CALL = {"function": {"name": "f", "arguments": f'{{"a": {many([], 100_000)}}}'}}
OVER = [
    ("/v1/messages", f'{{"messages": [{{"role": "user", "content": {BLOCKS}}}]}}', "262,144"),
    ("/v1/chat/completions", f'{{"messages": [{{"content": {BLOCKS}}}]}}', "262,144"),
    ("/v1/responses", f'{{"input": [{{"role": "user", "content": {BLOCKS}}}]}}', "262,144"),
    ("/abort_request", f'{{"other": {BLOCKS}}}', "262,144"),
    ("/generate", f'{{"input_ids": {many(1, 3_000_000)}}}', "2,097,152"),
    ("/v1/completions", {"prompt": "a", "json_schema": many([], 300_000)}, "262,144"),
    ("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [CALL] * 3}]}, "262,144"),
    ("/tokenize", {"prompt": "word " * 3_000_000}, "4,194,304"),
    ("/tokenize", {"prompt": ["word " * 1000] * 3000}, "4,194,304"),
    ("/tokenize", {"prompt": ["a"] * 4097}, "4,096"),
    (
        "/v1/messages/count_tokens",
        {"messages": [TURNS[0] | {"content": "a" * 2**23}]},
        "4,194,304",
    ),
    ("/detokenize", {"tokens": [5] * 600_000}, "524,288"),
    ("/detokenize", {"tokens": [[5]] * 4097}, "4,096"),
    (
        "/v1/completions",
        {
            "prompt": ["a"] * 4096,
            "logit_bias": dict.fromkeys(range(360), 1),
            "stop_token_ids": [*range(360)],
        },
        "2,097,152",
    ),
]


@pytest.mark.parametrize("index", range(len(OVER)))
def test_what_is_past_a_limit_is_refused_with_the_limit(scripted, index):
    path, body, limit = OVER[index]
    response = scripted.http.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert (response.status_code, limit in response.text) == (400, True), response.text


def test_a_long_conversation_and_text_full_of_punctuation_are_within_the_limits(scripted):
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}]}] * 16_384
    assert scripted.post("/v1/messages/count_tokens", messages=turns)["input_tokens"] > 16_384
    assert scripted.post("/tokenize", prompt='[{":\\' * 100_000)["count"] == 500_001
