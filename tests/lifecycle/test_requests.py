"""However a request ends, its work stops and its KV blocks are freed."""

import socket
import time

import httpx
import pytest

from tests.support.server import KEY, Server, endless_body, read_to_end, send_and_hold, wait_for

SHORT = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    flags = "--max-running-requests 1 --max-queued-requests 1 --chunked-prefill-size 2"
    flags += " --watchdog-timeout 3 --client-timeout 1"
    with Server(endless, tmp_path_factory.mktemp("small"), *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [5, 90_000], ids=["decoding", "prefilling"])
def test_a_disconnect_stops_the_work_running_or_queued(server, prompt, stream):
    with send_and_hold(server, endless_body(prompt, stream=stream)):
        wait_for(lambda: server.has_requests(running=1, waiting=0))
        with send_and_hold(server, endless_body(stream=stream)):
            wait_for(lambda: server.has_requests(running=1, waiting=1))
        wait_for(lambda: server.has_requests(running=1, waiting=0), 10)
    server.wait_until_idle(10)
    assert len(server.post("/generate", **SHORT)["output_ids"]) == 3


def test_a_full_queue_answers_at_once_and_the_server_stays_healthy(server):
    with send_and_hold(server, endless_body()), send_and_hold(server, endless_body()):
        wait_for(lambda: server.has_requests(running=1, waiting=1))
        response = server.http.post("/generate", json=SHORT | {"stream": True})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.http.get("/health").status_code == 200
        with send_and_hold(server, endless_body(), server.new_key()["secret"]):
            wait_for(
                lambda: server.has_requests(running=1, waiting=2)
            )  # Another tenant still has its share.
    server.wait_until_idle(10)
    assert server.http.post("/v1/completions", json={"prompt": "a", "n": 3}).status_code == 400


def test_a_frozen_engine_fails_health_and_new_requests_while_the_others_wait(server):
    with send_and_hold(server, endless_body(stream=True)) as stream, stream.makefile("rb") as lines:
        wait_for(lambda: server.has_requests(running=1, waiting=0))
        engine = server.children()["engine"]
        engine.suspend()
        try:
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post("/generate", json=SHORT).status_code == 503
            assert b": wait\n" in lines
        finally:
            engine.resume()
        assert any(line.startswith(b"data: {") and b"error" not in line for line in lines)
    wait_for(lambda: server.http.get("/health").status_code == 200)
    server.wait_until_idle()


def test_a_client_that_stalls_is_cut_off_and_its_request_ends(server):
    url = httpx.URL(server.url)
    head = f"POST /generate HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n"
    beginnings = ["", head, f"{head}Content-Length: 99999\r\n\r\n{{", f"{head}X: {'x' * 70_000}"]
    stalled = [socket.create_connection((url.host, url.port), timeout=30) for _ in beginnings]
    for connection, beginning in zip(stalled, beginnings, strict=True):
        connection.sendall(beginning.encode())
    with send_and_hold(server, endless_body(stream=True, return_logprob=True, top_logprobs_num=99)):
        server.await_running(1)
        server.wait_until_idle()  # It never read.
    assert [read_to_end(connection)[:12] for connection in stalled] == [
        "",
        "",
        "",
        "HTTP/1.1 400",
    ]


@pytest.mark.long
def test_a_client_that_reads_slowly_but_steadily_is_kept(server):
    body = endless_body(stream=True, return_logprob=True, top_logprobs_num=99)
    with send_and_hold(server, body) as connection:
        for _ in range(80):  # Far less than the kernel's buffer holds.
            assert connection.recv(32 << 10)
            time.sleep(0.1)
        assert server.state()["num_running_reqs"] == 1
    server.wait_until_idle()


@pytest.mark.long
def test_an_engine_that_stays_frozen_is_replaced(server):
    frozen = server.children()["engine"]
    frozen.suspend()
    wait_for(lambda: not frozen.is_running())
    wait_for(lambda: server.http.post("/generate", json=SHORT).status_code == 200)
