"""A child that dies comes back, and takes nothing with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import (
    Server,
    bearer,
    endless_body,
    events,
    read_to_end,
    send_and_hold,
    wait_for,
)


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    with Server(endless, tmp_path_factory.mktemp("restarts")) as server:
        yield server


def test_requests_outlive_their_engine_once_with_the_tokens_that_they_would_have_had(server):
    key, profile = server.new_key(), server.create("/profiles", start_step=10**9)
    sampled = {"max_new_tokens": 400, "ignore_eos": True, "n": 2, "frequency_penalty": 0.2}
    body = endless_body(20, stream=True, return_logprob=True, logprob_start_len=0)
    body["sampling_params"] = sampled | {"sampling_seed": 5, "temperature": 1}
    twice = send_and_hold(server, endless_body(), key["secret"])
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(
            server.http.post, "/generate", json=body, headers=bearer(key["secret"])
        )
        wait_for(
            lambda: (
                [r["completion_tokens"] > 9 for r in server.get("/requests")["data"]] == [True] * 2
            )
        )
        server.children()["engine"].kill()
    assert ": wait\n\n" in stream.result().text
    last, plain = (
        {e["index"]: e for e in all}
        for all in (events(stream.result()), server.post("/generate", **body))
    )
    for ours, expected in zip(last.values(), plain.values(), strict=True):
        assert (ours["output_ids"], ours["text"]) == (expected["output_ids"], expected["text"])
        for part in "input_token_logprobs", "output_token_logprobs":
            scores, truth = (
                [s or 0 for s, *_ in one["meta_info"][part]] for one in (ours, expected)
            )
            assert scores == pytest.approx(truth, abs=1e-3)
    assert (server.usage(key)["requests"], server.usage(key)["completion_tokens"]) == (1, 800)

    server.kill("engine")
    assert "died twice" in read_to_end(twice)
    wait_for(lambda: server.restarts("engine") == 2 and server.http.get("/ready").is_success)
    assert (server.usage(key)["requests"], server.usage(key)["aborted_requests"]) == (2, 1)
    wait_for(lambda: server.get(f"/profiles/{profile['id']}")["status"] == "failed")


def test_the_front(server):
    key = server.new_key(max_concurrent=1, token_budget=100_100)
    server.ask(key, 10, 10)
    with send_and_hold(server, endless_body(), key["secret"]):
        server.await_running(1)
        server.kill("front")
        reply = server.ask(key, 10, 10)  # It waits in the socket's queue.
    assert reply.headers["x-ratelimit-remaining-tokens"] == "100060"
    server.wait_until_idle()
    assert server.usage(key)["requests"] == 2


def test_inference_and_limits_go_on_while_admin_is_down(server):
    key = server.new_key(token_budget=60)
    server.ask(key, 10, 10)
    admin = server.children()["admin"]
    admin.suspend()
    assert [server.ask(key, 10, 10).status_code for _ in range(3)] == [200, 200, 429]
    server.kill("admin", admin)
    assert server.restarts("admin") == 1
    assert (server.usage(key)["requests"], server.ask(key, 1, 1).status_code) == (3, 429)
    assert server.http.post("/flush_cache", headers=bearer(server.admin_key)).status_code == 200


@pytest.mark.long
def test_keys_budgets_and_unstored_usage_outlive_the_whole_tree(tiny, tmp_path):
    with Server(tiny, tmp_path) as first:
        key = first.new_key(token_budget=60, budget_period="month")
        first.children()["admin"].suspend()
        assert first.ask(key, 20, 20).status_code == 200
        first.process.kill()
    with Server(tiny, tmp_path, "--trusted-network", "10.0.0.0/8", key=None) as second:
        assert [second.ask(key, 10, 10).status_code for _ in range(2)] == [200, 429]
        assert second.usage(key)["completion_tokens"] == 30
        assert second.ask({"secret": "test-key"}).status_code == 401  # Its flag is gone.
        forged = {"Authorization": "", "X-Forwarded-For": "10.0.0.1"}
        assert second.http.get("/v1/models", headers=forged).status_code == 401


@pytest.mark.stack
def test_inference_goes_on_while_postgres_is_down_and_usage_catches_up(tiny, tmp_path, postgres):
    with Server(tiny, tmp_path, "--database-url", postgres.new_database()) as server:
        key = server.new_key()
        postgres.stop()
        try:
            assert [server.ask(key).status_code for _ in range(5)] == [200] * 5
            assert server.admin.post("/keys", json={"name": "x"}).status_code == 503
            for role in "admin", "front":
                server.kill(role)
                wait_for(lambda role=role: server.restarts(role))
            assert server.ask(key).status_code == 200
            wait_for(lambda: server.get("/status")["database"] == "down")
        finally:
            postgres.start()
        assert server.usage(key)["requests"] == 6
        assert server.get("/audit", action="key.create")["data"][0]["outcome"] == "failed"
        assert "s3cret" not in server.log
        assert "Traceback" not in server.log
