"""Pauses, aborts and updates also reach the requests that are not in the engine yet."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.server import endless_body, send_and_hold, wait_for
from tests.support.weights import read_reply, versions_of


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.mark.parametrize(
    ("path", "body", "is_aborted"),
    [
        ("/pause_generation", {"mode": "abort"}, True),
        ("/abort_request", {"abort_all": True}, True),
        ("/update_weight_version", {"new_version": "aborting"}, True),
        ("/pause_generation", {"mode": "in_place"}, False),
    ],
)
def test_an_abort_ends_a_request_that_has_not_reached_the_engine(
    server, keyless, path, body, is_aborted
):
    data = json.dumps(endless_body(sampling_params={"max_new_tokens": 0}))
    go_on = threading.Event()

    def stalling_body():
        yield data[:1].encode()
        go_on.wait(60)
        yield data[1:].encode()

    def is_open():
        lines = keyless.get("/metrics").text.splitlines()
        gauges = [line for line in lines if "active" in line and '"/generate"' in line]
        return any(line.endswith(" 1.0") for line in gauges)

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(keyless.post, "/generate", content=stalling_body())
        wait_for(is_open)
        assert keyless.post(path, json=body).status_code == 200
        keyless.post("/continue_generation")
        if is_aborted:  # An engine that got the request could finish it before it read the abort.
            with suspended(server.children()["engine"]):
                go_on.set()
                reply.result(timeout=30)
        go_on.set()
    finish = reply.result().json()["meta_info"]["finish_reason"]["type"]
    assert finish == ("abort" if is_aborted else "length")


def test_a_pause_aborts_held_requests_and_an_update_inside_it_spares_new_ones(server, keyless):
    short = endless_body(sampling_params={"max_new_tokens": 2, "ignore_eos": True})
    keyless.post("/hold_requests")
    held = send_and_hold(server, short)
    wait_for(lambda: server.state()["num_waiting_reqs"] == 1)
    keyless.post("/pause_generation", json={"mode": "abort"})
    assert read_reply(held)["meta_info"]["finish_reason"]["type"] == "abort"
    keyless.post("/release_requests")
    new = send_and_hold(server, short)
    wait_for(lambda: server.state()["num_waiting_reqs"] == 1)
    keyless.post("/update_weight_version", json={"new_version": "next"})
    keyless.post("/continue_generation")
    reply = read_reply(new)
    assert (versions_of(reply), len(reply["output_ids"])) == (["next"], 2)
