"""An update that is to wait for running requests never changes the weights under them."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.server import wait_for
from tests.support.weights import (
    FROM_DISK,
    FROM_TENSORS,
    UP,
    payload,
    probe,
    rollout,
    tensors_of,
    versions_of,
)


def tokens_so_far(server):
    return sum(request["completion_tokens"] for request in server.get("/requests")["data"])


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def start_request(server, keyless, pool):
    """Starts an endless request, and returns a function that aborts it and gives its reply."""

    def end():
        keyless.post("/abort_request", json={"rid": "old"})
        return reply.result()

    def start():
        nonlocal reply
        reply = pool.submit(rollout, keyless, rid="old")
        wait_for(lambda: tokens_so_far(server))
        return end

    reply = None
    yield start
    keyless.post("/abort_request", json={"abort_all": True})


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_an_activation_during_a_pause_lets_requests_finish_first(
    server, keyless, pool, start_request, mode
):
    server.create("/weight-versions", version=mode, model_path="one")
    end = start_request()
    server.admin.post("/generation/pause", json={"mode": mode})
    late = pool.submit(rollout, keyless, 5)
    assert server.admin.post("/weight-versions/default/activate").json()["status"] == "staged"
    paused_at = tokens_so_far(server)
    resume = pool.submit(server.admin.post, "/generation/resume")
    wait_for(lambda: tokens_so_far(server) > paused_at + 5)
    assert not late.done()
    assert versions_of(end()) == [mode]
    assert resume.result().json()["weight_version"] == "default"
    assert versions_of(late.result()) == ["default"]


def test_by_default_a_trainers_update_leaves_paused_requests_to_the_mode(
    server, keyless, start_request
):
    end = start_request()
    keyless.post("/pause_generation", json={"mode": "in_place"})
    body = {"model_path": "one", "weight_version": "new", "keep_pause": True}
    assert keyless.post(FROM_DISK, json=body).status_code == 200
    paused_at = tokens_so_far(server)
    assert keyless.post("/continue_generation").status_code == 200
    wait_for(lambda: tokens_so_far(server) > paused_at)
    assert versions_of(end()) == ["default", "new"]
    keyless.post("/update_weight_version", json={"new_version": "not staged"})
    assert probe(server)[0] == "not staged"


def test_a_pause_fails_the_update_that_is_waiting(
    server, keyless, import_root, pool, start_request
):
    end = start_request()
    update = pool.submit(
        keyless.post, FROM_TENSORS, json=payload(tensors_of(import_root / "one", UP))
    )

    def is_holding():
        short = pool.submit(rollout, keyless, 1)
        wait_for(lambda: short.done() or server.state()["num_waiting_reqs"])
        return not wait([short], 0.5).done

    wait_for(is_holding)
    assert keyless.post("/pause_generation", json={"mode": "in_place"}).status_code == 200
    assert "cannot finish" in update.result().json()["message"]
    keyless.post("/continue_generation")  # It may report the same failure.
    assert probe(server)[0] == "default"
    assert versions_of(end()) == ["default"]


def test_with_memory_released_only_earlier_requests_fail_an_update(
    server, keyless, pool, start_request
):
    def load():
        body = {"model_path": "one", "version": "asleep", "reuse_label": True}
        return server.admin.post("/weight-versions", json=body)

    end = start_request()
    keyless.post("/release_memory_occupation", json={"tags": ["kv_cache"]})
    late = pool.submit(rollout, keyless, 5)
    wait_for(lambda: server.state()["num_waiting_reqs"] == 2)
    refused = load()
    assert versions_of(end()) == ["default"]
    accepted = load()
    keyless.post("/resume_memory_occupation")
    assert refused.status_code == 409
    assert "cannot finish" in refused.text
    assert (accepted.status_code, versions_of(late.result())) == (201, ["asleep"])


def pending(server):
    return server.get("/generation")["pending"]


def withdraw(server, **body):
    return server.admin.post("/generation/withdraw", json=body).status_code


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_withdrawal_frees_the_held_requests_and_keeps_the_weights(
    server, keyless, pool, start_request, is_paused
):
    end = start_request()
    body = {"version": "unwanted", "model_path": "one"}
    if is_paused:
        server.admin.post("/generation/pause")
        server.create("/weight-versions", **body)
        assert pending(server) == {"version": "unwanted", "status": "staged"}
        commit = pool.submit(server.admin.post, "/generation/resume")
    else:
        commit = pool.submit(server.admin.post, "/weight-versions", json=body)
    wait_for(lambda: pending(server) == {"version": "unwanted", "status": "waiting"})
    held = pool.submit(rollout, keyless, 5)
    assert [withdraw(server, version=name) for name in ("other", "unwanted")] == [409, 200]
    assert "withdrawn" in commit.result().json()["error"]["message"]
    assert versions_of(held.result()) == versions_of(end()) == ["default"]
    assert (pending(server), withdraw(server)) == (None, 409)


def test_a_trainer_learns_that_its_staged_update_was_withdrawn(server, keyless, import_root):
    part = payload(tensors_of(import_root / "one", UP))
    keyless.post("/pause_generation")
    assert keyless.post(FROM_TENSORS, json=part).status_code == 200
    assert pending(server) == {"version": None, "status": "staged"}
    assert withdraw(server) == 200
    assert keyless.post(FROM_TENSORS, json=part).status_code == 400
    assert "withdrawn" in keyless.post("/continue_generation").json()["message"]
    assert probe(server)[0] == "default"


def test_a_refused_activation_fails_the_pauses_end_only_if_more_was_sent(
    server, keyless, import_root
):
    def refused():
        return server.admin.post("/weight-versions/none/activate")

    def staged():
        return server.admin.post("/weight-versions/default/activate")

    def sent():
        return keyless.post(FROM_TENSORS, json=payload(tensors_of(import_root / "one", UP)))

    for calls, statuses in (
        ([refused], [404, 200]),
        ([refused, staged], [404, 200, 200]),
        ([staged, refused], [200, 404, 400]),
        ([refused, sent], [404, 400, 400]),
    ):
        keyless.post("/pause_generation")
        answers = [*(call() for call in calls), keyless.post("/continue_generation")]
        assert [answer.status_code for answer in answers] == statuses


def test_the_active_version_is_not_shown_as_failed(server):
    body = {"version": "default", "model_path": "none", "reuse_label": True}
    server.admin.post("/weight-versions?wait=false", json=body)
    wait_for(lambda: server.get("/weight-versions/default")["error"])
    version = server.get("/weight-versions/default")
    assert (version["status"], version["active"]) == ("stored", True)
