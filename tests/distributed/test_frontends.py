"""Two frontends and two replicas are one server, whichever frontend a request reaches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest
from msgspec.json import decode

from appliance.frontend.generation.occupancy import Occupancy, Resource
from appliance.frontend.inputs.seeds import Seeds
from tests.support.gateways import Scheduler, grpc_address, grpc_status
from tests.support.server import (
    ADMIN_KEY,
    KEY,
    Server,
    bearer,
    command,
    endless_body,
    send_and_hold,
    wait_for,
)

pytestmark = pytest.mark.long
FRONTENDS = ("front", "front-1")
SLOTS = 4
QUEUE = 2
SHORT = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def start(model, folder):
    flags = ["--tokenizer-worker-num", 2, "--dp-size", 2, "--grpc-port", 0, "--random-seed", 7]
    flags += ["--max-running-requests", SLOTS // 2, "--max-queued-requests", QUEUE]
    return Server(model, folder, *flags, "--drain-timeout", 20)


@pytest.fixture(scope="module")
def shared_server(endless, tmp_path_factory):
    with start(endless, tmp_path_factory.mktemp("frontends")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_for(lambda: not any(requests_by_replica(shared_server)))
    assert "Traceback" not in shared_server.log


@pytest.fixture
def pair(server):
    with client_of(server, 0) as first, client_of(server, 1) as second:
        yield first, second


@contextmanager
def client_of(server, number, key=KEY):
    """A client whose one connection leads to that frontend, since the other could not accept it."""
    other = server.children()[FRONTENDS[1 - number]]
    options = {"timeout": 60, "limits": httpx.Limits(max_connections=1, keepalive_expiry=None)}
    with httpx.Client(base_url=server.url, headers=bearer(key), **options) as client:
        other.suspend()
        try:
            wait_for(lambda: other.status() == psutil.STATUS_STOPPED)
            client.get("/liveness")
        finally:
            other.resume()
        yield client


def grpc_client_of(server, number, stack):
    frontend = server.children()[FRONTENDS[number]]
    port = int(grpc_address(server).split(":")[1])

    def connections():
        return {c.raddr for c in frontend.net_connections() if c.laddr.port == port and c.raddr}

    for _ in range(40):  # The kernel chooses, by a hash.
        before = connections()
        scheduler = stack.enter_context(Scheduler(server))
        scheduler.HealthCheck()
        if connections() - before:
            return scheduler
    raise AssertionError(f"frontend {number} took no connection")


def requests_by_replica(server, client=None):
    return [load["num_reqs"] for load in (client or server.http).get("/get_load").json()]


def post(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json() if reply.content else None


def test_each_frontend_checks_keys(pair):
    for client in pair:
        assert client.get("/v1/models", headers=bearer("wrong")).status_code == 401


def test_an_abort_finds_its_request(server, pair):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(post, pair[0], "/generate", **endless_body(rid="far"))
        wait_for(lambda: sum(requests_by_replica(server)) == 1)
        post(pair[1], "/abort_request", rid="far")
        assert running.result(30)["meta_info"]["finish_reason"]["type"] == "abort"


def test_both_frontends_serve_grpc_and_abort_for_each_other(server):
    with ExitStack() as stack:
        first, second = (grpc_client_of(server, number, stack) for number in range(2))
        replies = first.generate([7] * 5, 100_000, stream=True, request_id="far")
        next(replies)
        assert second.Abort(request_id="far").message.startswith("1 ")
        assert list(replies)[-1].complete.finish_reason == "abort"
        replies = second.generate([7] * 5, 100_000, stream=True, data_parallel_rank=1)
        next(replies)
        wait_for(lambda: [load.num_total_reqs for load in first.GetLoads().loads] == [0, 1])
        replies.cancel()


def test_a_session_goes_on_in_any_frontend(pair):
    name = post(pair[0], "/open_session", timeout=60)
    length = 0
    last = None
    assert pair[1].post("/open_session", json={"session_id": name}).status_code == 400
    for turn in range(6):
        params = {"session_params": {"id": name, "rid": last}, "sampling_params": SHORT}
        meta = post(pair[turn % 2], "/generate", input_ids=[7] * 3, **params)["meta_info"]
        assert meta["prompt_tokens"] == length + 3
        length = length + 7
        last = meta["id"]
    post(pair[1], "/close_session", session_id=name)
    for client in pair:
        reply = client.post("/generate", json={"input_ids": [7], **params})
        assert (reply.status_code, reply.json()["param"]) == (400, "session_params.id")


def test_a_background_response_is_followed_and_cancelled_from_another_frontend(server, pair):
    body = {"input": "a", "background": True, "ignore_eos": True, "max_output_tokens": 100_000}
    path = f"/v1/responses/{post(pair[0], '/v1/responses', **body)['id']}"
    with (
        pair[1].stream("GET", path, params={"stream": True}) as stream,
        client_of(server, 1) as third,
    ):
        events = (decode(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
        assert [next(events)["sequence_number"] for _ in range(20)] == list(range(20))
        assert post(third, f"{path}/cancel")["status"] == "cancelled"
        rest = [event["sequence_number"] for event in events]
    assert rest == list(range(20, 20 + len(rest)))
    assert pair[1].get(path).json() == pair[0].get(path).json()
    assert pair[1].get(path).json()["output"]


def test_the_queue_has_one_limit(server, pair):
    body = endless_body(stream=True)
    body["sampling_params"]["n"] = SLOTS + QUEUE
    short = {"input_ids": [7], "sampling_params": SHORT}
    with pair[0].stream("POST", "/generate", json=body) as flood:
        assert flood.status_code == 200
        assert "the queue is full" in pair[1].post("/generate", json=short).text
    wait_for(lambda: pair[1].post("/generate", json=short).status_code == 200)


def test_each_tenant_keeps_a_share_of_each_capacity_and_a_new_frontend_holds_nothing(tmp_path):
    first, second = (Occupancy(tmp_path / "table", number, 2) for number in range(2))
    first.add(Resource.MEDIA_BYTES, "flood", 9)
    admitted = [second.admits(Resource.MEDIA_BYTES, "flood", size, 10) for size in (1, 2)]
    admitted += [second.admits(Resource.MEDIA_BYTES, "other", size, 10) for size in (5, 6)]
    assert admitted == [True, False, True, False]
    second.add(Resource.MEDIA_BYTES, "other", 4)
    Occupancy(tmp_path / "table", 0, 2)
    assert (second.total(Resource.MEDIA_BYTES), second.total(Resource.ONLINE_SEQUENCES)) == (4, 0)


def test_the_random_seed_gives_one_series(tmp_path, pair):
    alone = Seeds(tmp_path / "a", 7)
    shared = [Seeds(tmp_path / "b", 7) for _ in range(2)]
    series = [alone.draw() for _ in range(6)]
    assert [shared[i % 2].draw() for i in range(6)] == series
    assert len({*series, Seeds(tmp_path / "c", 8).draw()}) == 7
    body = {"input_ids": [7], "sampling_params": {"temperature": 5, "max_new_tokens": 12}}
    samples = [post(client, "/generate", **body)["output_ids"] for client in pair * 8]
    assert len(set(map(tuple, samples))) == 16


def test_replicas_are_pinned_and_reported(server):
    for field, rank in ("data_parallel_rank", 1), ("routed_dp_rank", 0):
        reply = server.post("/generate", input_ids=[7], sampling_params=SHORT, **{field: rank})
        assert reply["meta_info"]["dp_rank"] == rank
    chat = {"messages": "a", "ignore_eos": True, "stream": True, "data_parallel_rank": 1}
    with server.http.stream("POST", "/v1/chat/completions", json=chat):
        wait_for(lambda: requests_by_replica(server) == [0, 1])
        (load,) = server.http.get("/v1/loads", params={"dp_rank": 1}).json()["loads"]
        assert (load["dp_rank"], load["max_running_requests"]) == (1, SLOTS // 2)
    info = server.http.get("/server_info").json()
    assert (info["dp_size"], info["tp_size"], len(info["internal_states"])) == (2, 1, 2)
    assert server.http.post("/generate", json=endless_body(routed_dp_rank=2)).status_code == 400


def test_a_frontend_that_restarts_rejoins(server):
    def logs_details(number):
        with client_of(server, number) as client:
            request = {"input_ids": [7], "sampling_params": SHORT, "rid": "logged"}
            return 'rid="logged"' in server.line_of(client.post("/generate", json=request))

    assert not logs_details(0)
    with client_of(server, 1, ADMIN_KEY) as client:
        post(client, "/configure_logging", log_requests=True)
    assert logs_details(0)
    body = {"input": "a", "background": True, "ignore_eos": True, "max_output_tokens": 100_000}
    with client_of(server, 1) as client:
        path = f"/v1/responses/{post(client, '/v1/responses', **body)['id']}"
    server.kill("front")
    with Scheduler(server) as scheduler:  # The other takes all connections meanwhile.
        assert scheduler.Abort(request_id="none").success
    wait_for(lambda: server.restarts("front") == 1)
    with ExitStack() as stack:
        assert logs_details(0)
        assert grpc_client_of(server, 0, stack).complete([7], 3).completion_tokens == 3
        client = stack.enter_context(client_of(server, 0))
        assert client.get(path).json()["status"] in ("queued", "in_progress")
        assert sum(requests_by_replica(server)) == 1
        assert post(client, f"{path}/cancel")["status"] == "cancelled"


def test_batches_run_after_the_second_frontend_has_restarted(server):
    server.kill("front-1")
    wait_for(lambda: server.restarts("front-1") == 1)
    row = b'{"custom_id":"a","method":"POST","url":"/v1/completions","body":{"prompt":"a"}}\n'
    file = server.openai.files.create(file=row, purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_for(lambda: server.openai.batches.retrieve(batch.id).request_counts.completed == 1)


def test_a_replica_that_is_down_refuses_only_what_is_pinned_to_it(server):
    body = {"input_ids": [7], "sampling_params": SHORT}
    with Scheduler(server, ADMIN_KEY) as scheduler:
        events = scheduler.SubscribeKvEvents()
        scheduler.HealthCheck()  # It follows the subscription.
        with (
            client_of(server, 0) as client,
            send_and_hold(server, endless_body(data_parallel_rank=1)),
        ):
            wait_for(lambda: requests_by_replica(server, client) == [0, 1])
            server.kill("engine-dp1")
            # Until this frontend knows, it takes a request, which then waits for the next engine.
            wait_for(lambda: requests_by_replica(server, client) == [0, 0])
            pinned = body | {"data_parallel_rank": 1}
            refusal = client.post("/generate", json=pinned)
            assert (refusal.status_code, "replica 1" in refusal.text) == (503, True)
            assert post(client, "/generate", **body)["meta_info"]["dp_rank"] == 0
            assert grpc_status(lambda: events)[0] == "DATA_LOSS"
            wait_for(lambda: client.post("/generate", json=pinned).status_code == 200)
            wait_for(
                lambda: requests_by_replica(server, client) == [0, 1]
            )  # The one that ran goes on there.


def test_the_grpc_port_is_not_shared_with_another_appliance_and_drains(endless, tmp_path):
    with start(endless, tmp_path) as server, Scheduler(server, ADMIN_KEY) as scheduler:
        ports = "--port", 0, "--admin-port", 0, "--grpc-port", grpc_address(server).split(":")[1]
        second = command("serve", "--model-path", endless, "--data-dir", tmp_path / "b", *ports)
        assert "is in use" in second.stderr
        events = scheduler.SubscribeKvEvents()
        replies = scheduler.generate([7] * 5, 600, stream=True)
        next(replies)
        server.process.terminate()
        assert grpc_status(lambda: events)[0] == "DATA_LOSS"
        assert list(replies)[-1].complete.completion_tokens == 600
        assert server.process.wait(15) == 0
        assert "Traceback" not in server.log
