"""Traces from a real server, and the OTEL_* variables that configure them."""

import json
import secrets
from itertools import pairwise

import pytest

from appliance.config.errors import StartError
from appliance.config.telemetry import TelemetryConfig
from appliance.telemetry.traces import Tracing, find_collector
from tests.support.otlp import Collector, attributes
from tests.support.server import Server, bearer, free_port, wait_for

STAGES = ["tokenize", "prefill_waiting", "prefill_forward", "decode_loop"]
QUICK = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
BODY = {"messages": "my private words", "max_tokens": 50, "ignore_eos": True, "temperature": 0.5}


def traced():
    """A new trace id, and the header that makes a request part of that trace."""
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}


@pytest.mark.parametrize(
    "protocol",
    [
        pytest.param("grpc", marks=pytest.mark.long),
        pytest.param("http/protobuf", marks=pytest.mark.stack),
    ],
)
def test_one_id_and_one_trace_from_the_caller_to_the_engine_and_to_sql(tiny, tmp_path, protocol):
    with Collector(protocol) as collector:
        flags = ["--otlp-traces-endpoint", collector.url.removeprefix("http://")]
        env = QUICK
        if protocol != "grpc":
            flags = []
            env = QUICK | {
                "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            }
        with Server(tiny, tmp_path, "--log-format", "json", *flags, env=env) as server:
            chat, chat_headers = traced()
            flush, flush_headers = traced()
            response = server.http.post("/v1/chat/completions", json=BODY, headers=chat_headers)
            server.http.post("/flush_cache", headers=flush_headers | bearer(server.admin_key))
            key = server.new_key()
            wait_for(lambda: len(collector.trace(chat)) == 7)
            wait_for(
                lambda: {"POST /flush_cache", "INSERT"} <= {s.name for s in collector.trace(flush)}
            )

    request_id = response.headers["x-request-id"]
    reply = response.json()
    spans = {span.name: span for span in collector.trace(chat)}
    root = spans[f"Req {request_id[:8]}"]
    stages = [spans[name] for name in STAGES]
    assert root.parent_span_id.hex() == "00f067aa0ba902b7"
    assert {spans[name].parent_span_id for name in ("front", "engine")} == {root.span_id}
    assert {stage.parent_span_id for stage in stages[1:]} == {spans["engine"].span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages))
    assert root.start_time_unix_nano <= stages[0].start_time_unix_nano
    assert root.end_time_unix_nano >= stages[-1].end_time_unix_nano
    lengths = [(stage.end_time_unix_nano - stage.start_time_unix_nano) / 1e6 for stage in stages]
    assert list(reply["timings"].values()) == pytest.approx(lengths, abs=0.02)
    assert 0 < reply["timings"]["prefill_ms"] < reply["timings"]["decode_ms"]
    root_attributes = attributes(root)
    assert (root_attributes["appliance.request_id"], reply["id"]) == (
        request_id,
        f"chatcmpl-{request_id}",
    )
    assert (
        root_attributes["gen_ai.usage.completion_tokens"],
        root_attributes["gen_ai.request.temperature"],
    ) == (50, 0.5)
    assert collector.services == {"appliance"}

    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = (line for line in lines if line.get("request_id") == request_id)
    assert (line["trace_id"], line["completion_tokens"], line["role"]) == (chat, 50, "front")
    for private in "private words", "test-key", key["secret"], key["name"]:
        assert private not in str(collector.spans) + server.log


@pytest.mark.long
def test_text_is_traced_only_on_demand(tiny, tmp_path):
    with (
        Collector("grpc") as collector,
        Server(
            tiny, tmp_path, "--otlp-traces-endpoint", collector.url, "--trace-content"
        ) as server,
    ):
        server.post("/v1/chat/completions", **BODY)
    assert "private words" in str(collector.spans)  # Sent when it stopped.


@pytest.mark.long
def test_a_dead_collector_harms_neither_replies_nor_the_log_nor_the_exit(tiny, tmp_path):
    flags = ["--otlp-traces-endpoint", f"127.0.0.1:{free_port()}"]
    with Server(tiny, tmp_path, *flags, env=QUICK) as server:
        for _ in range(30):
            assert server.post("/v1/chat/completions", **BODY)["usage"]["completion_tokens"] == 50
    assert server.process.returncode == 0
    assert server.log.count("WARNING") + server.log.count("ERROR") == 1


def test_the_standard_variables():
    def find(**variables):
        return find_collector(TelemetryConfig(), {f"OTEL_{k}": v for k, v in variables.items()})

    assert find() is find(EXPORTER_OTLP_ENDPOINT="http://a:4317", SDK_DISABLED="true") is None
    assert find(EXPORTER_OTLP_ENDPOINT="http://a:4317").protocol == "grpc"
    assert find(EXPORTER_OTLP_TRACES_ENDPOINT="http://a/v1/traces").protocol == "http/protobuf"
    with pytest.raises(StartError, match="http/json"):
        find(TRACES_EXPORTER="otlp", EXPORTER_OTLP_PROTOCOL="http/json")
    assert find(TRACES_EXPORTER="OTLP", EXPORTER_OTLP_PROTOCOL="GRPC").protocol == "grpc"
    assert find(TRACES_EXPORTER="zipkin", SDK_DISABLED="true") is None
    with pytest.raises(StartError, match="zstd"):
        find(TRACES_EXPORTER="otlp", EXPORTER_OTLP_COMPRESSION="zstd")


@pytest.mark.parametrize(
    ("protocol", "variables"),
    [
        ("grpc", {"ENDPOINT": "{}", "COMPRESSION": "none"}),
        ("grpc", {"ENDPOINT": "{}", "TRACES_COMPRESSION": "deflate"}),
        ("grpc", {"ENDPOINT": "{}", "COMPRESSION": "", "INSECURE": "", "TRACES_ENDPOINT": ""}),
        ("http", {"ENDPOINT": "{}/v1/traces"}),
        ("http", {"ENDPOINT": "{}/other", "TRACES_ENDPOINT": "{}/v1/traces"}),
    ],
)
def test_spans_arrive_with_each_form_of_the_variables(monkeypatch, protocol, variables):
    with Collector(protocol) as collector:
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value.format(collector.url))
        tracing = Tracing("front", TelemetryConfig())
        tracing.tracer.start_span("one").end()
        tracing.flush()
        assert [span.name for span in wait_for(lambda: collector.spans, 10)] == ["one"]


def test_a_value_that_the_sdk_refuses_ends_the_start_with_a_sentence(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "0")
    with Collector("grpc") as collector, pytest.raises(StartError, match="max_queue_size"):
        Tracing("front", TelemetryConfig(trace_endpoint=collector.url))
