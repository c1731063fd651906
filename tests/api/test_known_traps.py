"""Faults that other servers of these APIs have had, and that no feature's own test would show."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.metrics import scrape, value
from tests.support.server import ADMIN_KEY, bearer, read_to_end, send_and_hold, wait_for

IDS = list(range(100, 130))


def test_a_stop_wins_over_the_length_and_id_zero_is_trimmed(server):
    params = {"logit_bias": {0: 100}, "stop_token_ids": [0], "skip_special_tokens": False}
    reply = server.post("/generate", input_ids=IDS, sampling_params=params | {"max_new_tokens": 1})
    assert (reply["text"], reply["output_ids"]) == ("", [0])
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 0}


def test_each_prompt_has_its_own_no_stop_trim_and_lengths_are_checked(server, tokenizer):
    params = {"logit_bias": {tokenizer.convert_tokens_to_ids("a"): 100}, "stop": "aa"}
    each = [params | {"no_stop_trim": keep} for keep in (True, False)]
    replies = server.post("/generate", text=["one", "two"], sampling_params=each)
    assert [reply["text"] for reply in replies] == ["aa", ""]
    body = {"text": ["one", "two", "six"], "sampling_params": each}
    assert server.http.post("/generate", json=body).json()["param"] == "sampling_params"


def test_a_request_that_needs_no_penalty_gets_the_models_own_logits(server, reference):
    def outputs(*each):
        greedy = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
        params = [greedy | own for own in each]
        replies = server.post("/generate", input_ids=[IDS] * len(each), sampling_params=params)
        return [reply["output_ids"] for reply in replies]

    plain, biased = reference.greedy(IDS, 12), {"logit_bias": {7: 100}}
    neutral = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
    assert outputs(biased, neutral) == [[7] * 12, plain]  # No row of these steps has a penalty.
    penalized, beside = outputs({"presence_penalty": -2}, neutral)
    assert penalized != plain == beside
    assert outputs({}, neutral) == [plain, plain]  # In slots that had them.


def test_part_of_a_character_keeps_its_raw_bytes(server, tokenizer):
    body = {"messages": "a", "regex": "Ж", "logprobs": True, "stream": True, "temperature": 0}
    scored = [
        chunk["choices"][0]["logprobs"] for chunk in server.post("/v1/chat/completions", **body)
    ]
    entries = [entry for some in filter(None, scored) for entry in some["content"]]
    assert [entry["bytes"] for entry in entries[:2]] == [[0xD0], [0x96]]


def test_a_reader_that_waits_loses_no_id(server):
    params = {"max_new_tokens": 200, "temperature": 0, "ignore_eos": True}
    body, key = {"input_ids": IDS, "sampling_params": params}, server.new_key()
    reader = send_and_hold(server, body | {"stream": True}, key["secret"])
    wait_for(lambda: server.usage(key)["requests"])
    *_, last = (line for line in read_to_end(reader).splitlines() if line.startswith("data: {"))
    assert json.loads(last[6:])["output_ids"] == server.post("/generate", **body)["output_ids"]


def test_an_abort_before_the_first_token_has_a_full_reply(server):
    body = {"input_ids": IDS, "rid": "early", "return_logprob": True}
    whole = server.post("/generate", **body, sampling_params={"max_new_tokens": 1})
    server.http.post("/pause_generation", headers=bearer(ADMIN_KEY)).raise_for_status()
    with ThreadPoolExecutor() as pool:
        try:
            call = pool.submit(server.post, "/generate", **body)
            wait_for(lambda: server.state()["num_waiting_reqs"])
            server.http.post("/abort_request", json={"rid": "early"}).raise_for_status()
            reply = call.result(60)
        finally:
            server.http.post("/continue_generation", headers=bearer(ADMIN_KEY))
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]["type"]) == ([], "abort")
    assert (reply.keys(), reply["meta_info"].keys()) == (whole.keys(), whole["meta_info"].keys())


def test_a_browser_is_never_asked_for_credentials(server):
    headers = {"Origin": "https://app.example", "Cookie": "key=test-key; api_key=test-key"}
    response = httpx.get(f"{server.url}/v1/models", headers=headers)
    assert response.status_code == 401
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert "access-control-allow-credentials" not in response.headers


def test_the_hit_rate_outlasts_the_decode_steps_that_follow(server):
    params = {"max_new_tokens": 100, "ignore_eos": True}
    for _ in range(2):
        server.post("/generate", input_ids=IDS, sampling_params=params)
    server.wait_until_idle()
    assert 0 < value(scrape(server), "sglang:cache_hit_rate") <= 1


def test_ctrl_c_is_for_the_supervisor_alone(server):
    before = server.children()
    for child in before.values():
        child.send_signal(signal.SIGINT)
    assert server.generate(server.new_key()).status_code == 200
    assert server.children() == before
