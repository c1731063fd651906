"""Budgets, rate limits and concurrency limits, on a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import bearer, endless_body, send_and_hold, wait_for


def test_thirty_at_once_against_a_nearly_spent_budget(server):
    key = server.new_key(token_budget=1000, budget_period="month")
    assert server.generate(key, 780, 20).status_code == 200
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda _: server.generate(key, 10, 40), range(30)))
    assert sorted(reply.status_code for reply in replies) == [200] * 4 + [429] * 26
    assert all(int(r.headers["Retry-After"]) >= 1 for r in replies if r.status_code == 429)
    assert server.get(f"/keys/{key['id']}")["budget_used"] == 1000
    refusals = server.get("/audit", actor=key["id"])["data"]
    assert {(entry["outcome"], entry["detail"][:3]) for entry in refusals} == {("refused", "429")}


def test_a_request_with_no_length_is_capped_at_what_is_left(server):
    key = server.new_key(token_budget=51)
    replies = server.generate(key, 10, None, n=2).json()
    assert [reply["meta_info"]["finish_reason"] for reply in replies] == [
        {"type": "length", "length": 20}
    ] * 2
    client = server.openai.with_options(api_key=key["secret"])
    with pytest.raises(openai.RateLimitError) as caught:
        client.completions.create(model="tiny", prompt=[1])
    assert caught.value.code == "insufficient_quota"
    server.admin.patch(f"/keys/{key['id']}", json={"token_budget": 55})
    assert (
        client.completions.create(
            model="tiny", prompt=[1], extra_body={"ignore_eos": True}
        ).usage.total_tokens
        == 5
    )


def test_what_was_reserved_but_not_used_comes_back(server):
    key = server.new_key(token_budget=1000, tokens_per_minute=10**6)
    body = {"prompt": [5] * 9, "max_tokens": 900, "logit_bias": {2: 100}}
    for left in 91, 81, 71:
        response = server.http.post("/v1/completions", json=body, headers=bearer(key["secret"]))
        assert response.headers["x-ratelimit-remaining-tokens"] == str(left)


def test_rates_carry_openais_headers(server):
    key = server.new_key(requests_per_minute=3, tokens_per_minute=60)
    first = server.generate(key).headers
    assert first["x-ratelimit-limit-requests"] == "3"
    assert first["x-ratelimit-remaining-requests"] == "2"
    assert first["x-ratelimit-limit-tokens"] == "60"
    assert first["x-ratelimit-remaining-tokens"] == "52"
    assert (
        server.generate(key, 50, 50).json()["param"] == "tokens_per_minute"
    )  # It counts as a request.
    with server.http.stream(
        "POST",
        "/v1/completions",
        json={"prompt": "a", "stream": True},
        headers=bearer(key["secret"]),
    ) as second:
        assert second.headers["x-ratelimit-remaining-requests"] == "0"
    third = server.generate(key)
    assert (third.status_code, third.json()["param"]) == (429, "requests_per_minute")
    assert 1 <= int(third.headers["Retry-After"]) <= 30


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_charged_and_frees_its_reservation(server, stream):
    key = server.new_key(max_concurrent=1, token_budget=100_010)
    with send_and_hold(server, endless_body(stream=stream), key["secret"]):
        wait_for(lambda: server.state()["num_used_tokens"] > 32)
        assert server.generate(key, 1, 1).json()["param"] == "max_concurrent"
    wait_for(lambda: server.usage(key)["requests"])
    usage = server.usage(key)
    assert (usage["aborted_requests"], usage["prompt_tokens"]) == (1, 5)
    assert 16 < usage["completion_tokens"] == usage["aborted_tokens"] - 5
    left = server.generate(key, 1, 1).headers["x-ratelimit-remaining-tokens"]
    assert int(left) == 100_010 - usage["aborted_tokens"] - 2


def test_a_prompt_is_charged_only_as_far_as_it_was_computed(server):
    key = server.new_key()
    with send_and_hold(server, endless_body(90_000), key["secret"]):
        server.await_running(1)
    wait_for(lambda: server.usage(key)["requests"])
    assert 0 < server.usage(key)["prompt_tokens"] < 90_000
