"""The timeouts that the frontend learns from real disconnects reach the scheduler."""

import time

import pytest

from tests.support.server import KEY, Server, endless_body, send_and_hold, wait_for


def first_to_run(server, key, blocker):
    """Which of two requests, queued two seconds apart, runs once `blocker` has closed."""
    with send_and_hold(server, endless_body(prompt=5), key):
        wait_for(lambda: server.has_requests(running=1, waiting=1))
        time.sleep(2)
        with send_and_hold(server, endless_body(prompt=6), key):
            wait_for(lambda: server.has_requests(running=1, waiting=2))
            blocker.close()
            wait_for(lambda: server.has_requests(running=1, waiting=1))
            (running,) = (r for r in server.get("/requests")["data"] if r["state"] != "queued")
    server.wait_until_idle()
    return {5: "older", 6: "newer"}[running["prompt_tokens"]]


@pytest.mark.long
def test_after_queued_clients_disconnect_only_their_tenants_newest_goes_first(endless, tmp_path):
    with Server(endless, tmp_path, "--max-running-requests", 1) as server:
        blocker = send_and_hold(server, endless_body())
        wait_for(lambda: server.has_requests(running=1, waiting=0))
        impatient = [send_and_hold(server, endless_body()) for _ in range(3)]
        wait_for(lambda: server.has_requests(running=1, waiting=3))
        time.sleep(5)
        for connection in impatient:
            connection.close()
        wait_for(lambda: server.has_requests(running=1, waiting=0))
        assert first_to_run(server, KEY, blocker) == "newer"

        other = server.new_key()["secret"]
        blocker = send_and_hold(server, endless_body(), other)
        wait_for(lambda: server.has_requests(running=1, waiting=0))
        assert first_to_run(server, other, blocker) == "older"
