"""What the frontend learns from real hang-ups reaches the scheduler."""

import time

from tests.support.server import KEY, Server, endless_body, send_and_hold, wait_for


def holds(server, running, waiting):
    state = server.state()
    return (state["num_running_reqs"], state["num_waiting_reqs"]) == (running, waiting)


def first_to_run(server, key, blocker):
    """Of two requests that queue two seconds apart."""
    with send_and_hold(server, endless_body(prompt=5), key):
        wait_for(lambda: holds(server, 1, 1))
        time.sleep(2)
        with send_and_hold(server, endless_body(prompt=6), key):
            wait_for(lambda: holds(server, 1, 2))
            blocker.close()
            wait_for(lambda: holds(server, 1, 1))
            (running,) = (r for r in server.get("/requests")["data"] if r["state"] != "queued")
    server.wait_until_idle()
    return {5: "older", 6: "newer"}[running["prompt_tokens"]]


def test_after_queued_callers_hang_up_only_their_tenants_newest_goes_first(endless, tmp_path):
    with Server(endless, tmp_path, "--max-running-requests", 1) as server:
        blocker = send_and_hold(server, endless_body())
        wait_for(lambda: holds(server, 1, 0))
        leavers = [send_and_hold(server, endless_body()) for _ in range(3)]
        wait_for(lambda: holds(server, 1, 3))
        time.sleep(5)
        for leaver in leavers:
            leaver.close()
        wait_for(lambda: holds(server, 1, 0))
        assert first_to_run(server, KEY, blocker) == "newer"

        other = server.new_key()["secret"]
        blocker = send_and_hold(server, endless_body(), other)
        wait_for(lambda: holds(server, 1, 0))
        assert first_to_run(server, other, blocker) == "older"
