"""A child process that dies is restarted, and no request or usage is lost with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.admin.test_batches import finish, row, submit
from tests.support.ledger import BUDGET, TimedStream, assert_budget_agrees
from tests.support.server import (
    Server,
    bearer,
    endless_body,
    events,
    read_to_end,
    send_and_hold,
    wait_for,
)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    with Server(endless, tmp_path_factory.mktemp("restarts")) as server:
        yield server


def count_decoding(server):
    return sum(request["completion_tokens"] > 9 for request in server.get("/requests")["data"])


def last_by_sample(stream_events):
    return {event["index"]: event for event in stream_events}.values()


def logprobs_of(event, part):
    return [logprob or 0 for logprob, *_ in event["meta_info"][part]]


def test_requests_outlive_their_engine_once_with_the_tokens_that_they_would_have_had(server):
    key = server.new_key()
    profile = server.create("/profiles", start_step=10**9)
    sampled = {"max_new_tokens": 400, "ignore_eos": True, "n": 2, "frequency_penalty": 0.2}
    body = endless_body(20, stream=True, return_logprob=True, logprob_start_len=0)
    body["sampling_params"] = sampled | {"sampling_seed": 5, "temperature": 1}
    killed_twice = send_and_hold(server, endless_body(), key["secret"])
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(
            server.http.post, "/generate", json=body, headers=bearer(key["secret"])
        )
        wait_for(lambda: count_decoding(server) == 2)
        server.children()["engine"].kill()
    assert ": wait\n\n" in stream.result().text
    resumed = last_by_sample(events(stream.result()))
    uninterrupted = last_by_sample(server.post("/generate", **body))
    for ours, expected in zip(resumed, uninterrupted, strict=True):
        assert (ours["output_ids"], ours["text"]) == (expected["output_ids"], expected["text"])
        for part in "input_token_logprobs", "output_token_logprobs":
            assert logprobs_of(ours, part) == pytest.approx(logprobs_of(expected, part), abs=1e-3)
    assert (server.usage(key)["requests"], server.usage(key)["completion_tokens"]) == (1, 800)

    server.kill("engine")
    assert "died twice" in read_to_end(killed_twice)
    wait_for(lambda: server.restarts("engine") == 2 and server.http.get("/ready").is_success)
    assert (server.usage(key)["requests"], server.usage(key)["aborted_requests"]) == (2, 1)
    wait_for(lambda: server.get(f"/profiles/{profile['id']}")["status"] == "failed")


def test_a_stream_that_dies_with_its_frontend_is_charged_exactly(server):
    key = server.new_key(max_concurrent=1, token_budget=BUDGET)
    control = bearer(server.admin_key)
    server.generate(key, 10, 10)
    stream = TimedStream(server, key, n=2)
    wait_for(lambda: stream.delivered() > 50)
    pause = server.http.post("/pause_generation", json={"mode": "in_place"}, headers=control)
    assert pause.is_success
    (request,) = server.get("/requests")["data"]
    wait_for(lambda: stream.delivered() == request["completion_tokens"])
    server.kill("front")
    # This waits in the socket's queue.
    assert server.http.post("/continue_generation", json={}, headers=control).is_success
    usage = server.usage(key)
    assert (usage["requests"], usage["aborted_requests"]) == (2, 1)
    assert usage["prompt_tokens"] == 10 + TimedStream.PROMPT_TOKENS
    assert usage["completion_tokens"] == 10 + stream.delivered()
    assert_budget_agrees(server, key)
    assert server.generate(key).status_code == 200
    server.wait_until_idle()


def test_a_prompt_that_dies_with_its_frontend_is_charged_as_far_as_it_was_computed(server):
    key = server.new_key()
    with send_and_hold(server, endless_body(90_000), key["secret"]):
        wait_for(lambda: server.state()["num_used_tokens"] > 3 * chunk_size(server))
        server.kill("front")
    server.wait_until_idle()
    usage = server.usage(key)
    assert (usage["requests"], usage["completion_tokens"]) == (1, 0)
    assert 0 < usage["prompt_tokens"] < 90_000


def chunk_size(server):
    return server.http.get("/server_info").json()["chunked_prefill_size"]


def test_inference_and_limits_go_on_while_admin_is_down(server):
    key = server.new_key(token_budget=60)
    server.generate(key, 10, 10)
    admin = server.children()["admin"]
    admin.suspend()
    assert [server.generate(key, 10, 10).status_code for _ in range(3)] == [200, 200, 429]
    server.kill("admin", admin)
    assert server.restarts("admin") == 1
    assert (server.usage(key)["requests"], server.generate(key, 1, 1).status_code) == (3, 429)
    assert server.http.post("/flush_cache", headers=bearer(server.admin_key)).status_code == 200


def test_batch_rows_that_run_again_after_admins_death_are_charged_once(server):
    key = server.new_key(token_budget=BUDGET)
    client = server.openai.with_options(api_key=key["secret"])
    rows = [row(i, prompt=[7] * 5, max_tokens=60, ignore_eos=True) for i in range(20)]
    batch = submit(client, rows)
    admin = server.children()["admin"]
    wait_for(lambda: server.state()["num_running_reqs"])
    admin.suspend()
    server.wait_until_idle()  # Rows have finished, and admin will never store them.
    server.kill("admin", admin)
    wait_for(lambda: server.restarts("admin"))
    batch, results, _ = finish(client, batch)
    assert server.log.count("POST /v1/completions 200") > len(results) == 20
    usage = server.usage(key)
    assert (usage["requests"], usage["prompt_tokens"], usage["completion_tokens"]) == (
        20,
        100,
        1200,
    )
    assert_budget_agrees(server, key)


def test_keys_budgets_and_unstored_usage_outlive_all_processes(tiny, tmp_path):
    with Server(tiny, tmp_path) as first:
        key = first.new_key(token_budget=60, budget_period="month")
        first.children()["admin"].suspend()
        assert first.generate(key, 20, 20).status_code == 200
        first.process.kill()
    with Server(tiny, tmp_path, "--trusted-network", "10.0.0.0/8", key=None) as second:
        assert [second.generate(key, 10, 10).status_code for _ in range(2)] == [200, 429]
        assert second.usage(key)["completion_tokens"] == 30
        assert second.generate({"secret": "test-key"}).status_code == 401  # Its flag is gone.
        forged = {"Authorization": "", "X-Forwarded-For": "10.0.0.1"}
        assert second.http.get("/v1/models", headers=forged).status_code == 401


@pytest.mark.stack
def test_inference_goes_on_while_postgres_is_down_and_usage_catches_up(tiny, tmp_path, postgres):
    with Server(tiny, tmp_path, "--database-url", postgres.new_database()) as server:
        key = server.new_key()
        postgres.stop()
        try:
            assert [server.generate(key).status_code for _ in range(5)] == [200] * 5
            assert server.admin.post("/keys", json={"name": "x"}).status_code == 503
            for role in "admin", "front":
                server.kill(role)
                wait_for(lambda role=role: server.restarts(role))
            assert server.generate(key).status_code == 200
            wait_for(lambda: server.get("/status")["database"] == "down")
        finally:
            postgres.start()
        assert server.usage(key)["requests"] == 6
        assert server.get("/audit", action="key.create")["data"][0]["outcome"] == "failed"
        assert "s3cret" not in server.log
        assert "Traceback" not in server.log
