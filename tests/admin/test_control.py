"""Flushes, aborts, profiles and logging, through both ports, and their audit."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

from admin.profiles import traces
from tests.support.server import bearer, endless_body, read_to_end, send_and_hold, wait_for

PROMPT = list(range(200, 260))


def control(server, path, secret=None, **body):
    return server.http.post(path, json=body or None, headers=bearer(secret or server.admin_key))


def latest_audit(server, action, **filters):
    entry = server.get("/audit", action=action, limit=1, **filters)["data"][0]
    return entry["target"], entry["outcome"], entry["port"]


def test_caches_are_private_and_a_flush_under_load_changes_no_output(server):
    first, same, other = (server.new_key(tenant=tenant) for tenant in ("red", "red", "blue"))

    def cached(key):
        return server.generate(key, PROMPT).json()["meta_info"]["cached_tokens"]

    assert [cached(first), cached(same), cached(other)] == [0, 59, 0]
    flush = server.create("/cache-flushes", tenant="red")
    assert flush["tokens_freed"] >= 60
    assert [cached(other), cached(same)] == [59, 0]
    assert server.get("/cache-flushes")["data"][0] == flush
    assert latest_audit(server, "cache.flush") == (flush["id"], "success", "admin")

    def outputs():
        return [
            reply["output_ids"] for reply in server.generate(first, PROMPT, 300, n=4, seed=1).json()
        ]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(outputs)
        while not running.done():
            assert control(server, "/flush_cache").text.startswith("Cache flushed.")
    assert running.result() == outputs()
    assert latest_audit(server, "cache.flush")[1:] == ("success", "data")
    assert cached(other) == 0
    assert control(server, "/flush_cache", first["secret"]).status_code == 403
    assert latest_audit(server, "cache.flush")[1:] == ("refused", "data")
    for bad in {"adapter": "none"}, {"tiers": ["disk"]}, {"tennant": "red"}:
        assert server.admin.post("/cache-flushes", json=bad).status_code == 400
    assert cached(other) == 59


def test_an_abort_matches_exactly_and_only_within_the_tenant(server):
    mine, theirs = server.new_key()["secret"], server.new_key()["secret"]
    job1, job10 = (send_and_hold(server, endless_body(rid=rid), mine) for rid in ("job1", "job10"))
    server.await_running(2)
    assert control(server, "/abort_request", theirs, rid="job1").status_code == 200
    assert control(server, "/abort_request", mine, abort_all=True).status_code == 403
    assert control(server, "/abort_request", mine, rid="").status_code == 400
    assert server.state()["num_running_reqs"] == 2
    control(server, "/abort_request", mine, rid="job1")
    assert server.state()["num_running_reqs"] == 1
    head, _, body = read_to_end(job1).partition("\r\n\r\n")
    reply = json.loads(body)
    assert head.startswith("HTTP/1.1 200")
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert reply["meta_info"]["completion_tokens"] == len(reply["output_ids"]) > 0
    assert latest_audit(server, "request.abort") == ("job1", "success", "data")
    control(server, "/abort_request", server.new_key(scopes=["weights"])["secret"], abort_all=True)
    assert '"abort"' in read_to_end(job10)


def test_no_text_of_a_callers_can_clog_the_audit_log(server):
    key = server.new_key()
    rng = random.Random(0)
    rid = "\0" + "".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(1000))
    assert control(server, "/abort_request", key["secret"], rid=rid).status_code == 200
    assert server.get("/audit", actor=key["id"])["data"][0]["target"][1:] == rid[1:256]


def test_aborting_the_first_sample_keeps_the_prompt_logprobs_and_their_charge(server):
    key = server.new_key()
    body = endless_body(12000, rid="j", return_logprob=True, logprob_start_len=0)
    held = send_and_hold(
        server, body | {"sampling_params": {"n": 2, "max_new_tokens": 1}}, key["secret"]
    )
    wait_for(lambda: server.state()["num_running_reqs"])
    control(server, "/abort_request", key["secret"], rid="j_0")
    _, second = json.loads(read_to_end(held).partition("\r\n\r\n")[2])
    assert (
        len(second["meta_info"]["input_token_logprobs"])
        == server.usage(key)["prompt_tokens"]
        == 12000
    )


def finished(server, profile):
    path = f"/profiles/{profile['id']}"
    wait_for(lambda: server.get(path)["status"] != "running")
    return server.get(path)


def step_names(server, profile, **query):
    trace = server.admin.get(f"/profiles/{profile['id']}/trace", params=query).content
    events = json.loads(gzip.decompress(trace))["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == "user_annotation"]


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [("first", 0, 60), ("second", 10, 70), ("first", 100, 20)]
    totals = traces._Totals()
    totals.add(1, [{"ph": "X", "cat": "kernel", "name": n, "ts": t, "dur": d} for n, t, d in spans])
    shares = {kernel.name: kernel.share for kernel in totals.summary().top_kernels}
    assert shares == {"first": 0.8, "second": 0.2}


def test_a_profile_by_steps_and_by_stage(server):
    key = server.new_key()
    profile = server.create("/profiles", num_steps=20)
    assert server.admin.post("/profiles").status_code == 409
    assert server.admin.get(f"/profiles/{profile['id']}/trace").status_code == 409
    assert server.generate(key, 30, 40).status_code == 200
    summary = finished(server, profile)["summary"]
    assert step_names(server, profile) == ["prompt step"] + ["decode step"] * 19
    assert (summary["steps"], 0 < summary["idle_share"] < 1) == (20, True)
    assert "aten::bmm" in [kernel["name"] for kernel in summary["top_kernels"]]
    assert 0.5 < sum(kernel["share"] for kernel in summary["top_kernels"]) <= 1.001
    assert server.admin.post(f"/profiles/{profile['id']}/stop").status_code == 409

    staged = server.create("/profiles", num_steps=2, by_stage=True)
    server.generate(key, [9] * 1500, 10)
    stages = finished(server, staged)["summary"]["stages"]
    assert {stage: part["steps"] for stage, part in stages.items()} == {"prompt": 2, "decode": 2}
    assert step_names(server, staged, stage="decode") == ["decode step"] * 2
    assert server.admin.delete(f"/profiles/{staged['id']}").status_code == 204
    assert not (server.data / "profiles" / staged["id"]).exists()


def test_profiles_by_time_and_until_stopped_and_old_ones_are_pruned(server):
    with send_and_hold(server, endless_body()):
        server.await_running(1)
        assert control(server, "/start_profile", output_dir="/etc").status_code == 400
        assert control(server, "/start_profile").status_code == 200
        assert control(server, "/start_profile").status_code == 409
        assert control(server, "/stop_profile").status_code == 200
        assert server.state()["num_running_reqs"] == 1
    stopped = server.get("/profiles")["data"][0]
    assert (stopped["status"], stopped["summary"]["steps"] > 0) == ("done", True)
    # An earlier refusal may reach the database after it, through the journal.
    assert latest_audit(server, "profile.stop", target=stopped["id"])[1:] == ("success", "data")
    assert control(server, "/stop_profile").status_code == 409
    assert latest_audit(server, "profile.stop")[1:] == ("refused", "data")
    server.wait_until_idle()
    timed = [finished(server, server.create("/profiles", duration_seconds=0.05)) for _ in range(3)]
    assert step_names(server, timed[0]) == []
    wait_for(lambda: server.get("/profiles")["data"] == timed[::-1])
    assert len(list((server.data / "profiles").iterdir())) == 3


def test_requests_are_logged_on_demand_and_their_text_stays_on_its_line(server):
    def send(rid):
        body = {"prompt": "my secret\nERROR forged", "max_tokens": 1, "rid": rid}
        return server.line_of(server.http.post("/v1/completions", json=body))

    assert "rid=" not in send("rid-off")
    control(server, "/configure_logging", log_requests=True)
    line = send("rid-counts")
    assert 'rid="rid-counts"' in line and "secret" not in line
    control(server, "/configure_logging", log_requests_level=3)
    assert "my secret\\nERROR forged" in send("rid-text")
    assert control(server, "/configure_logging", dump_requests_folder="/tmp").status_code == 400
    control(server, "/configure_logging", log_requests=False)
    assert latest_audit(server, "logging.configure") == ("logging", "success", "data")


def test_each_change_to_a_key_is_audited_with_its_actor(server):
    actor = server.new_key(scopes=["admin"], expires_at="2999-01-01T00:00:00Z")
    key = server.new_key()
    path = f"/keys/{key['id']}"
    headers = bearer(actor["secret"])
    server.admin.patch(path, json={"weight": 2}, headers=headers)
    server.admin.patch(path, json={"weight": -2}, headers=headers)
    server.admin.post(f"{path}/rotate", headers=headers)
    server.admin.delete(path, headers=headers)
    entries = server.get("/audit", target=key["id"])["data"][::-1]
    assert [(entry["action"], entry["outcome"]) for entry in entries] == [
        ("key.create", "success"),
        ("key.update", "success"),
        ("key.update", "refused"),
        ("key.rotate", "success"),
        ("key.revoke", "success"),
    ]
    assert {entry["actor"] for entry in entries[1:]} == {actor["id"]}


def test_status_and_nodes(server):
    with send_and_hold(server, endless_body()):
        wait_for(lambda: server.get("/status")["running_requests"] == 1)
        status = server.get("/status")
    assert (status["state"], status["queued_requests"]) == ("ready", 0)
    assert status["kv_tokens_in_use"] > 0
    assert {process["role"] for process in status["processes"]} == {"engine", "front", "admin"}
    assert "load_weights" in [phase["name"] for phase in status["phases"]]
    wait_for(lambda: server.get("/nodes")["data"][0]["keys_current"])
    assert [(node["id"], node["online"]) for node in server.get("/nodes")["data"]] == [
        (status["node"], True)
    ]
