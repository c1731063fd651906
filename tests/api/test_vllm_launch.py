"""A server that is started with vLLM's flags: its aliases, and its order of priorities."""

import pytest

from tests.support.server import Server, bearer, endless_body, send_and_hold

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def launched(endless, tmp_path_factory):
    flags = "--served-model-name main org/alias --scheduling-policy priority --max-num-seqs 1"
    with Server(endless, tmp_path_factory.mktemp("vllm"), *flags.split()) as server:
        yield server


@pytest.mark.parametrize("allowed", ["main", "org/alias", "other"])
def test_an_alias_is_the_model(launched, allowed):
    key = launched.new_key(models=[allowed])
    headers = bearer(key["secret"])
    is_allowed = allowed != "other"
    cards = launched.http.get("/v1/models", headers=headers).json()["data"]
    listed = [("main", None), ("org/alias", None)] if is_allowed else []
    assert [(card["id"], card["parent"]) for card in cards] == listed

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    }
    for name in "main", "org/alias":
        for path, body in bodies.items():
            reply = launched.http.post(path, json=body | {"model": name}, headers=headers)
            assert reply.status_code == (200 if is_allowed else 403), reply.text
    if is_allowed:
        assert launched.http.get("/v1/models/org/alias", headers=headers).json() == cards[1]
        rows = launched.get("/usage", key_id=key["id"], group_by="model")["data"]
        assert [(row["model"], row["requests"]) for row in rows] == [("main", 8)]


def test_the_lowest_priority_runs_first(launched):
    with send_and_hold(launched, endless_body(priority=5)):
        launched.await_running(1)
        params = {"max_new_tokens": 2, "ignore_eos": True}
        for priority in 4, -(2**63):  # Each preempts the request that has the only slot.
            reply = launched.post(
                "/generate", input_ids=[7], sampling_params=params, priority=priority
            )
            assert len(reply["output_ids"]) == 2
    launched.wait_until_idle()
