"""A reply that breaks its schema is a server error on every route, and never `stop`."""

import json

import pytest

from tests.support.gateways import Scheduler, grpc_status
from tests.support.server import ROOT, Server

# Python runs this in each of the server's processes. It makes every schema's grammar wrong,
# and ends the compilation of a boolean as the deadline by the clock does.
FAULTY_GRAMMARS = r"""
import signal, sys
if "appliance.grammar.worker" in sys.orig_argv:
    from appliance.grammar import compiler
    def schema_ebnf(schema, _):
        if schema == {"type": "boolean"}:
            signal.raise_signal(signal.SIGALRM)
        return r'root ::= "{\"a\": 6}"'
    compiler.schema_ebnf = schema_ebnf
else:
    from appliance.grammar import worker
    worker._CLOCK_FACTOR = 0
"""
ROUTES = [
    "chat",
    "completions",
    "generate",
    "responses",
    "messages",
    "chat tools",
    "messages tools",
]


@pytest.fixture(scope="module")
def faulty_server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "sitecustomize.py").write_text(FAULTY_GRAMMARS)
    with Server(tiny, folder, "--grpc-port", 0, env={"PYTHONPATH": f"{folder}:{ROOT}"}) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def request(route, maximum):
    schema = {"type": "object", "properties": {"a": {"type": "integer", "maximum": maximum}}}
    form = {"type": "json_schema", "name": "s", "schema": schema}
    chat = {"model": "default", "messages": [{"role": "user", "content": "A"}], "max_tokens": 99}
    kept = {"no_stop_trim": True, "skip_special_tokens": False}
    function = {"type": "function", "function": {"name": "f", "parameters": schema}}
    tool = {"tools": [{"name": "f", "input_schema": schema}]}
    return {
        "chat": ("/v1/chat/completions", chat | {"response_format": form, "n": 2}),
        "completions": ("/v1/completions", {"prompt": "A", "json_schema": schema} | kept),
        "generate": ("/generate", {"text": "A", "sampling_params": {"json_schema": schema}}),
        "responses": ("/v1/responses", {"input": "A", "text": {"format": form}}),
        "messages": ("/v1/messages", chat | {"output_config": {"format": form}}),
        "chat tools": (
            "/v1/chat/completions",
            chat | {"tools": [function], "tool_choice": function},
        ),
        "messages tools": (
            "/v1/messages",
            chat | tool | {"tool_choice": {"type": "tool", "name": "f"}},
        ),
    }[route]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_an_invalid_reply_is_an_error_and_a_valid_one_is_not(faulty_server, route, stream):
    def send(maximum):
        path, body = request(route, maximum)
        response = faulty_server.http.post(path, json=body | {"stream": stream})
        ends = [f':"{end}"' for end in ("stop", "tool_calls", "end_turn")]
        ends += ['"stop_reason":"tool_use"', '"status":"completed"']
        has_stopped = any(end in response.text for end in ends)
        return response.status_code, "breaks its schema's maximum" in response.text, has_stopped

    assert send(maximum=6) == (200, False, True)
    assert send(maximum=5) == (200 if stream else 500, True, False)


@pytest.mark.parametrize("stream", [False, True])
def test_an_invalid_reply_is_an_error_over_grpc(faulty_server, stream):
    def send(maximum):
        _, body = request("completions", maximum)
        params = {"json_schema": json.dumps(body["json_schema"]), "ignore_eos": False}
        for reply in scheduler.generate([100], 99, params=params, stream=stream):
            if reply.HasField("complete"):
                endings.append(reply.complete.finish_reason)

    endings = []
    with Scheduler(faulty_server) as scheduler:
        send(maximum=6)
        code, message = grpc_status(lambda: send(maximum=5))
    assert (code, endings) == ("INTERNAL", ["stop"])
    assert "breaks its schema's maximum" in message


def test_a_compilation_that_passes_its_deadline_may_be_tried_again(faulty_server):
    body = {"prompt": "A", "json_schema": {"type": "boolean"}}
    response = faulty_server.http.post("/v1/completions", json=body)
    assert (response.status_code, "retry-after" in response.headers) == (503, True)
    assert "too busy to compile" in response.text


def test_a_tiny_bounded_number_is_written(server):
    number = {"type": "number", "minimum": 1e-9, "maximum": 1e-7}
    schema = {"type": "object", "properties": {"adam_eps": number}, "required": ["adam_eps"]}
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
    body = {"messages": "A", "response_format": form, "n": 8, "seed": 0, "max_tokens": 200}
    for choice in server.post("/v1/chat/completions", **body)["choices"]:
        assert choice["finish_reason"] == "stop"
        assert 1e-9 <= json.loads(choice["message"]["content"])["adam_eps"] <= 1e-7
