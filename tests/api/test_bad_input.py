"""Bad input gets a 400 that names its field, before any byte of a stream, and hurts nobody."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.completions import CompletionRequest
from appliance.frontend.api.sglang.request import GenerateRequest, SamplingParams

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
GOOD = {CHAT: {"messages": "hi"}, TEXT: {"prompt": "hi"}, GENERATE: {"text": "hi"}}
JSON = {"Content-Type": "application/json"}
NAN, INF = float("nan"), float("inf")
SAMPLING = {
    "temperature": [NAN, INF, -1, "hot"],
    "top_p": [0, 1.1, NAN],
    "top_k": [-2, 1.5],
    "min_p": [-0.1, 2],
    "frequency_penalty": [3, NAN],
    "presence_penalty": [-3],
    "repetition_penalty": [0, 2.1],
    "n": [0, 3_000_000],
    "seed": [2**64, "x"],
    "logit_bias": [
        {"384": 1},
        {"-1": 1},
        {"x": 1},
        {"5": INF},
        {str(2**70): 1},
        dict.fromkeys(map(str, range(16385)), "x"),
    ],
    "stop": [["x"] * 257, "x" * 1025, [5]],
    "stop_token_ids": [[384], [-1], [True], 5],
    "regex": ["[z-a", "a(?=b)", "(" * 5000],
    "json_schema": ['{"properties":{"k":7}}', "{", "5", "false", {"$ref": "file:///schema.json"}],
    "ebnf": ["root ::= (", "start ::= 'a'", "root ::= root"],
    "structural_tag": ["{}", "[]", {"structures": [{"begin": "a", "end": "b"}], "triggers": ["x"]}],
    "response_format": [
        {"type": "yaml"},
        {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"name": "s"}},
    ],
    "stop_regex": ["(", "a*", "((a{999}){999}){999}", ["a"] * 33, "a" * 257],
    "thinking_budget": [-1],
}
BY_ROUTE = {
    CHAT: {
        "messages": [
            [],
            "",
            "x " * 600,
            [{"role": "wizard", "content": "x"}],
            [{"role": "tool", "content": "x"}],
            [{"role": "user", "content": 5}],
            *(
                [{"role": role, "tool_calls": [{"function": {"name": "f", "arguments": text}}]}]
                for role, text in [("assistant", 5), ("assistant", []), ("user", "{}")]
            ),
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
        ],
        "max_tokens": [-1],
        "max_completion_tokens": [-1],
        "min_tokens": [600],
        "top_logprobs": [129, 2],
        "best_of": [2],
        "continue_final_message": [True],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [{"chat_template": "x"}, {"tokenize": True}, {"messages": []}],
        "tools": [
            [{"type": "web_search"}],
            [{"function": {"name": "a b"}}],
            [{"function": {"name": "f"}}] * 2,
            [{"function": {"name": "f", "parameters": {"required": "a"}}}],
            [{"function": {"name": "f", "parameters": {"$ref": "#/x", "x": {"type": 5}}}}],
            [{"function": {"name": "f", "parameters": {"not": {"const": 1}}, "strict": True}}],
        ],
        "tool_choice": ["required", "any", {"type": "function", "function": {"name": "f"}}],
        "reasoning_effort": ["some"],
        "session_params": [{"id": "none"}],
        "priority": [2**63],
    },
    TEXT: {
        "prompt": [
            "",
            [],
            [[]],
            [""],
            [384],
            [-1],
            [1.5],
            [True],
            ["a", [1]],
            {},
            5,
            None,
            [5] * 512,
            ["a"] * 4097,
        ],
        "max_tokens": [600],
        "max_completion_tokens": [600],
        "logprobs": [-1, 129],
        "suffix": ["end"],
        "lora_path": ["mine"],
    },
    GENERATE: {
        "text": ["", [5], None, "x" * 100_000],
        "sampling_params": [
            {"max_tokns": 5},
            [{}, {}],
            {"max_new_tokens": 600},
            {"min_new_tokens": 129},
            5,
        ],
        "rid": [["a", "b"]],
        "return_routed_experts": [True],
        "bootstrap_room": [0],
        "custom_logit_processor": ["gASV"],
    },
}


def cases():
    for path in GOOD:
        for field, values in (SAMPLING | BY_ROUTE[path]).items():
            for value in values:
                nested = path == GENERATE and field in SAMPLING
                change = {"sampling_params": {field: value}} if nested else {field: value}
                yield path, GOOD[path] | change, field
    for ids in [], [384], [[1], [-1]], "text", [2**70], [None]:
        yield GENERATE, {"input_ids": ids}, "input_ids"
    yield GENERATE, {"text": "a", "input_ids": [1]}, "text"
    yield (
        GENERATE,
        {"text": "a", "return_logprob": True, "logprob_start_len": 9},
        "logprob_start_len",
    )
    yield TEXT, {"prompt": "a", "regex": "a", "ebnf": 'root ::= "a"'}, "one constraint"
    yield (
        GENERATE,
        {"text": "a", "sampling_params": {"n": 4096}, "return_hidden_states": True},
        "hidden",
    )
    yield TEXT, {"prompt": "a", "n": 4096, "max_tokens": 400, "logprobs": 128}, "max_tokens"
    yield TEXT, {"prompt": "a", "min_tokens": 1, "stop_token_ids": [*range(384)]}, "min_tokens"
    yield TEXT, {"prompt": "a"} | dict.fromkeys(map(str, range(300))), "fields"
    yield GENERATE, {"text": "a", "sampling_params": {"top_p": 2}}, "sampling_params.top_p"
    yield TEXT, {"prompt": ["a"] * 5, "n": 4096}, "n"
    yield TEXT, {"prompt": [5] * 400, "n": 4096, "echo": True, "logprobs": 9}, "prompt"


def test_bad_fields_beside_a_running_request(server):
    steady = {"prompt": "A", "max_tokens": 500, "seed": 1, "n": 2, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.post, TEXT, **steady)
        for path, body, field in cases():
            response = server.http.post(
                path, content=json.dumps(body | {"stream": True}), headers=JSON
            )
            assert response.status_code == 400, (path, body)
            error = response.json()
            assert field in error["message"] or field == "sampling_params", (path, body, error)
            assert (error["object"], error["code"]) == ("error", 400)
            assert error["error"]["message"] == error["message"]
    assert running.result()["choices"] == server.post(TEXT, **steady)["choices"]


def test_a_length_error_gives_the_numbers(server):
    response = server.http.post(TEXT, json={"prompt": [5] * 1200})
    assert "prompt has 1,200 tokens but the context holds 512" in response.json()["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000, b'{"n": 1e999}'],
    ids=lambda body: repr(body[:20]),
)
def test_bad_json(server, body):
    assert server.http.post(TEXT, content=body, headers=JSON).status_code == 400


def test_media_types(server):
    body = b'\xef\xbb\xbf{"prompt": "hi", "max_tokens": 1}'
    for kind, status in (None, 200), ("Application/JSON; charset=utf-8", 200), ("text/plain", 400):
        headers = {"Content-Type": kind} if kind else {}
        assert server.http.post(TEXT, content=body, headers=headers).status_code == status


def test_a_large_body_is_refused_before_it_is_sent(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer test-key\r\n"
            b"Content-Length: 9999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = server.http.post(GENERATE, content=(b" " * 2**16 for _ in range(17)), headers=JSON)
    assert (chunked.status_code, "1,048,576" in chunked.text) == (413, True)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.sampled_from([2**63, -(2**70), 1e308, 1e-320])
    | st.floats()
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["1", "role", "content", "n"]), inner)
    ),
    max_leaves=5,
)


def changes(model):
    return st.dictionaries(st.sampled_from(sorted(model.model_fields)), VALUES, max_size=2)


@settings(max_examples=150)
@given(
    chat=changes(ChatRequest),
    text=changes(CompletionRequest),
    generate=changes(GenerateRequest),
    params=changes(SamplingParams),
)
def test_no_value_in_any_field_is_a_server_error(server, chat, text, generate, params):
    bodies = [
        (CHAT, GOOD[CHAT] | chat | {"max_tokens": 2}),
        (TEXT, GOOD[TEXT] | {"max_tokens": 2} | text),
        (GENERATE, {"input_ids": [1], "sampling_params": {"max_new_tokens": 2}} | generate),
        (GENERATE, GOOD[GENERATE] | {"sampling_params": {"max_new_tokens": 2} | params}),
    ]
    for path, body in bodies:
        response = server.http.post(path, content=json.dumps(body), headers=JSON)
        assert response.status_code in (200, 400, 404), (body, response.text)
