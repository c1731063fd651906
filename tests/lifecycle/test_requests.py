"""However a request ends, its work stops and its pages come back."""

import pytest

from tests.support.server import Server, endless_body, read_to_end, send_and_hold, wait_for

SHORT = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    flags = "--max-running-requests 1 --max-queued-requests 1 --chunked-prefill-size 2"
    flags += " --watchdog-timeout 2"
    with Server(endless, tmp_path_factory.mktemp("small"), *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


def holds(server, running, waiting):
    state = server.state()
    return (state["num_running_reqs"], state["num_waiting_reqs"]) == (running, waiting)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [5, 90_000], ids=["decoding", "in its prompt"])
def test_hanging_up_stops_the_work_running_or_queued(server, prompt, stream):
    with send_and_hold(server, endless_body(prompt, stream=stream)):
        wait_for(lambda: holds(server, 1, 0))
        with send_and_hold(server, endless_body(stream=stream)):
            wait_for(lambda: holds(server, 1, 1))
        wait_for(lambda: holds(server, 1, 0), 10)
    server.wait_until_idle(10)
    assert len(server.post("/generate", **SHORT)["output_ids"]) == 3


def test_a_full_queue_answers_at_once_and_the_server_stays_healthy(server):
    with send_and_hold(server, endless_body()), send_and_hold(server, endless_body()):
        wait_for(lambda: holds(server, 1, 1))
        response = server.http.post("/generate", json=SHORT | {"stream": True})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.http.get("/health").status_code == 200
        with send_and_hold(server, endless_body(), server.new_key()["secret"]):
            wait_for(lambda: holds(server, 1, 2))  # Another tenant still has its share.
    server.wait_until_idle(10)
    assert server.http.post("/v1/completions", json={"prompt": "a", "n": 3}).status_code == 400


def test_a_frozen_engine_fails_health_and_its_callers(server):
    stream, whole = (send_and_hold(server, endless_body(stream=s)) for s in (True, False))
    wait_for(lambda: holds(server, 1, 1))
    engine = server.children()["engine"]
    engine.suspend()
    try:
        assert read_to_end(whole).startswith("HTTP/1.1 503")
        ending = read_to_end(stream)[-300:]
        assert "stopped making progress" in ending
        assert "data: [DONE]" in ending
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/generate", json=SHORT).status_code == 503
    finally:
        engine.resume()
    wait_for(lambda: server.http.get("/health").status_code == 200)
    server.wait_until_idle()


@pytest.mark.long
def test_an_engine_that_stays_frozen_is_replaced(server):
    frozen = server.children()["engine"]
    frozen.suspend()
    wait_for(lambda: not frozen.is_running())
    wait_for(lambda: server.http.post("/generate", json=SHORT).status_code == 200)
