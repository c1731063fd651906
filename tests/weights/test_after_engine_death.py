"""Control calls see the requests that wait to be sent again after an engine's death.

The streams are on one frontend, which hears of the death last. The calls come from elsewhere.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.server import (
    ADMIN_KEY,
    KEY,
    Server,
    bearer,
    endless_body,
    send_and_hold,
    wait_for,
)
from tests.support.weights import UP, payload, perturbed, read_reply, tensors_of, versions_of

pytestmark = pytest.mark.long
NUM_STREAMS = 48


@pytest.fixture(scope="module", params=[1, 2], ids=["one replica", "two replicas"])
def server_and_checkpoint(endless, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("barrier")
    tuned = perturbed(endless, folder / "tuned", 0)
    flags = "--tokenizer-worker-num", 2, "--dp-size", request.param, "--import-root", folder
    flags += "--max-total-tokens", 400_000, "--load-balance-method", "round_robin"
    with Server(endless, folder, *flags) as server:
        server.create("/weight-versions", version="tuned", model_path=str(tuned))
        yield server, tuned
        assert "Traceback" not in server.log


@pytest.fixture
def server(server_and_checkpoint):
    server, _ = server_and_checkpoint
    assert server.admin.post("/weight-versions/default/activate").json()["active"]
    return server


@contextmanager
def interrupted_requests(server):
    """Starts many requests, and yields their connections and a function for a control call.

    That function kills an engine, and makes its call before any request has been sent again.
    """
    children = server.children()
    engines = [child for name, child in children.items() if name.startswith("engine")]
    with stopped(children["front-1"]):
        streams = [send_and_hold(server, endless_body()) for _ in range(NUM_STREAMS)]
        wait_for(lambda: count_sequences(server) == NUM_STREAMS)
    wait_for(lambda: min(token_counts(server)) > 0)

    def call(path, **body):
        url = server.admin_url if path.startswith("/admin") else server.url
        options = {"json": body, "headers": bearer(ADMIN_KEY), "timeout": 120}

        with stopped(children["front"]):
            engines[-1].kill()
            engines[-1].wait(30)
            wait_for(lambda: is_serving(server, len(engines) - 1), 180)
            wait_for(lambda: server.get("/status")["state"] == "ready")
            reply = pool.submit(httpx.post, url + path, **options)
            assert not wait([reply], 1).done
        return reply

    with ThreadPoolExecutor() as pool:
        try:
            yield streams, call
        finally:
            control(server, "/abort_request", abort_all=True)


def test_a_pause_aborts_them_all(server):
    with interrupted_requests(server) as (streams, call):
        assert call("/pause_generation", mode="abort").result().status_code == 200
        replies = [*map(read_reply, streams)]
        server.admin.post("/generation/resume")
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}


def test_an_activation_waits_for_them_all(server):
    with interrupted_requests(server) as (streams, call):
        activation = call("/admin/v1/weight-versions/tuned/activate")
        await_more_tokens(server)
        assert (len(token_counts(server)), activation.done()) == (NUM_STREAMS, False)
    assert activation.result().json()["active"]
    assert [versions_of(read_reply(stream)) for stream in streams] == [["default"]] * NUM_STREAMS


def test_an_update_in_place_fails_none(server, server_and_checkpoint):
    body = payload(
        tensors_of(server_and_checkpoint[1], UP), weight_version="new", running_requests="in_place"
    )
    with interrupted_requests(server) as (streams, call):
        assert call("/update_weights_from_tensor", **body).result().status_code == 200
        await_more_tokens(server)
    assert [versions_of(read_reply(stream)) for stream in streams] == [
        ["default", "new"]
    ] * NUM_STREAMS


def test_a_hold_lets_them_all_go_on(server):
    with interrupted_requests(server) as (streams, call):
        assert call("/hold_requests").result().status_code == 200
        await_more_tokens(server)
        control(server, "/release_requests")
    assert len([*map(read_reply, streams)]) == NUM_STREAMS


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_keeps_them_all_ahead_of_an_activation(server, mode):
    with ThreadPoolExecutor() as pool, interrupted_requests(server) as (streams, call):
        assert call("/pause_generation", mode=mode).result().status_code == 200
        assert server.admin.post("/weight-versions/tuned/activate").json()["status"] == "staged"
        resume = pool.submit(server.admin.post, "/generation/resume", timeout=120)
        await_more_tokens(server)
        assert (len(token_counts(server)), resume.done()) == (NUM_STREAMS, False)
    assert resume.result().json()["weight_version"] == "tuned"
    assert [versions_of(read_reply(stream)) for stream in streams] == [["default"]] * NUM_STREAMS


def test_they_all_outlast_a_release_of_memory(server):
    with interrupted_requests(server) as (streams, call):
        assert call("/release_memory_occupation", tags=["kv_cache"]).result().status_code == 200
        refused = server.admin.post("/weight-versions/tuned/activate")
        control(server, "/resume_memory_occupation")
        assert refused.status_code == 409
        assert "cannot finish" in refused.text
        await_more_tokens(server)
        assert len(token_counts(server)) == NUM_STREAMS
    assert [versions_of(read_reply(stream)) for stream in streams] == [["default"]] * NUM_STREAMS


def test_a_flush_waits_for_them_all_and_fails_none(server):
    with interrupted_requests(server) as (streams, call):
        assert call("/flush_cache").result().status_code == 200
        await_more_tokens(server)
        assert len(token_counts(server)) == NUM_STREAMS
    assert [versions_of(read_reply(stream)) for stream in streams] == [["default"]] * NUM_STREAMS


@contextmanager
def stopped(process):
    process.suspend()
    try:
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def count_sequences(server):
    """On a new connection, since one that is open may lead to a stopped frontend."""
    loads = httpx.get(f"{server.url}/get_load", headers=bearer(KEY), timeout=60).json()
    return sum(load["num_reqs"] for load in loads)


def is_serving(server, replica):
    body = endless_body(sampling_params={"max_new_tokens": 1}, data_parallel_rank=replica)
    reply = httpx.post(f"{server.url}/generate", json=body, headers=bearer(KEY), timeout=60)
    return reply.is_success


def token_counts(server):
    return [request["completion_tokens"] for request in server.get("/requests")["data"]]


def await_more_tokens(server):
    """Waits until each request has more than it had. Those of another replica may be far ahead."""

    def counts():
        return {r["id"]: r["completion_tokens"] for r in server.get("/requests")["data"]}

    before = counts()
    wait_for(lambda: all(count > before[name] for name, count in counts().items()))


def control(server, path, **body):
    server.http.post(path, json=body, headers=bearer(ADMIN_KEY)).raise_for_status()
