"""Updates from disk and from tensors, and what they mean for requests."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import adapted, save_adapter
from tests.support.models import Reference, save_model
from tests.support.server import (
    ADMIN_KEY,
    Server,
    bearer,
    command,
    endless_body,
    send_and_hold,
    wait_for,
)
from tests.support.weights import (
    FROM_DISK,
    FROM_TENSORS,
    NORM,
    PROMPT,
    UP,
    assert_serves,
    payload,
    perturbed,
    probe,
    rollout,
    tensors_of,
)


def matches(reference, reply, start=0, end=None):
    """Whether a reply's tokens, up to 20 from `start`, have the logprobs of the reference."""
    entries = reply["meta_info"]["output_token_logprobs"]
    served = torch.tensor([logprob for logprob, _, _ in entries])
    end = min(end or len(served), start + 20)
    expected = reference.logprobs(PROMPT + reply["output_ids"][:end])[len(PROMPT) - 1 :]
    return bool((served[:end] - expected)[start:].abs().max() < 1e-3)


def last_tokens_match(reference, reply):
    return matches(reference, reply, start=max(len(reply["output_ids"]) - 20, 0))


def test_updates_from_disk_and_hub_partial_updates_and_rollbacks_with_a_warm_cache(
    server, keyless, base, import_root, references
):
    folder = save_adapter(base, import_root / "adapter", target_modules="all-linear")
    server.create("/adapters", name="kept", source="adapter")
    for adapter in None, "kept":
        probe(server, lora_path=adapter)
    made = server.create("/weight-versions", version="v1", model_path="one")
    assert (made["active"], made["restorable"]) == (True, True)
    assert_serves(server, "v1", references["one"].logprobs)
    assert_serves(server, "v1", adapted(import_root / "one", folder).logprobs, lora_path="kept")
    duplicate = server.admin.post("/weight-versions", json={"version": "v1", "model_path": "two"})
    assert duplicate.status_code == 409

    reply = keyless.post(FROM_DISK, json={"model_path": "org/tuned"}).json()
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    label = keyless.get("/model_info").json()["weight_version"]
    assert label.startswith("update-")
    assert_serves(server, label, references["two"].logprobs)

    (import_root / "part").mkdir()
    part = tensors_of(import_root / "one", UP, NORM)
    save_file(part, import_root / "part/some.safetensors")
    mixed = Reference(import_root / "two")
    mixed.model.load_state_dict(part, strict=False)
    server.create("/weight-versions", version="mixed", model_path="part")
    for name, reference in (
        ("v1", references["one"]),
        ("mixed", mixed),
        ("default", references["default"]),
    ):
        done = command("weights", "activate", name, "--url", server.admin_url, "--key", ADMIN_KEY)
        assert done.returncode == 0, done.stderr
        assert_serves(server, name, reference.logprobs)
    listed = json.loads(
        command("weights", "list", "--json", "--url", server.admin_url, "--key", ADMIN_KEY).stdout
    )
    assert [v["version"] for v in listed["data"] if v["active"]] == ["default"]

    save_file(tensors_of(import_root / "two", UP, NORM), import_root / "part/some.safetensors")
    changed = server.admin.post("/weight-versions/mixed/activate")
    assert changed.status_code == 400
    assert "changed" in changed.text
    shutil.rmtree(import_root / "part")
    assert not server.get("/weight-versions/mixed")["restorable"]
    again = keyless.post(FROM_DISK, json={"model_path": str(base), "weight_version": "again"})
    assert again.status_code == 200
    first_checksum = server.get("/weight-versions/default")["checksum"]
    assert server.get("/weight-versions/again")["checksum"] == first_checksum
    newest_entry = server.get("/audit", action="weights.update")["data"][0]
    assert newest_entry["target"].startswith("again wv_")


def test_bad_sources_change_nothing(server, keyless, import_root, references, tmp_path):
    truncated = shutil.copytree(import_root / "one", import_root / "cut") / "model.safetensors"
    truncated.write_bytes(truncated.read_bytes()[:-5])
    save_model(import_root / "deeper", num_hidden_layers=3)
    save_model(import_root / "narrow", hidden_size=32, tie_word_embeddings=True)
    good = tensors_of(import_root / "one")
    embedding = good["model.embed_tokens.weight"]
    for cause, route, body in [
        ("cannot read", FROM_DISK, {"model_path": "cut"}),
        ("num_hidden_layers", FROM_DISK, {"model_path": "deeper"}),
        ("has shape", FROM_DISK, {"model_path": "narrow/model.safetensors"}),
        ("outside the import roots", FROM_DISK, {"model_path": str(tmp_path)}),
        ("Hub", FROM_DISK, {"model_path": "org/none"}),
        ("load_format", FROM_DISK, {"model_path": "one", "load_format": "pt"}),
        ("NaN", FROM_TENSORS, payload(good | {UP: good[UP] / 0})),
        ("as torch.float32", FROM_TENSORS, payload({NORM: good[NORM].double() * 1e300})),
        ("no tensor named", FROM_TENSORS, payload(good | {"z": good[NORM].clone()})),
        ("they are tied", FROM_TENSORS, payload(good | {"lm_head.weight": embedding + 1})),
        ("cannot read", FROM_TENSORS, {"serialized_named_tensors": ["%"]}),
        ("--allow-pickled-tensors", FROM_TENSORS, {"serialized_named_tensors": ["gARdlC4="]}),
        ("load_format", FROM_TENSORS, payload(good, load_format="os.system")),
        ("no update has begun", "/end_weight_update", {}),
        ("no tensor named", "/get_weights_by_name", {"name": "z"}),
    ]:
        response = keyless.post(route, json=body)
        assert response.status_code == 400, response.text
        assert cause in response.json()["message"]
    assert_serves(server, "default", references["default"].logprobs)
    assert not list(server.data.glob("weights/incoming-*"))


@pytest.mark.parametrize("running", ["wait", "abort", "recompute", "in_place"])
def test_what_becomes_of_running_requests(server, keyless, import_root, references, running):
    with ThreadPoolExecutor() as pool:
        old = pool.submit(rollout, keyless, rid="old")
        server.await_running(1)
        body = payload(
            tensors_of(import_root / "one"), weight_version="new", running_requests=running
        )
        update = pool.submit(keyless.post, FROM_TENSORS, json=body)
        if running == "wait":
            # A request that comes while the update waits is held, and gets the new weights.
            while True:
                late = pool.submit(rollout, keyless, 5)
                wait_for(lambda: late.done() or server.state()["num_waiting_reqs"])  # noqa: B023
                with pytest.raises(TimeoutError):
                    update.result(0.1)
                if not late.done():
                    break
        else:
            assert update.result().status_code == 200
            late = pool.submit(rollout, keyless, 5)
            late.result()
        keyless.post("/abort_request", json={"rid": "old"})
    reply = old.result()
    meta = reply["meta_info"]
    assert late.result()["meta_info"]["weight_version"] == "new"
    assert matches(references["one"], late.result())
    if running in ("wait", "abort"):
        assert (meta["weight_version"], "weight_versions" in meta) == ("default", False)
        assert last_tokens_match(references["default"], reply)
        return
    first, second = meta["weight_versions"]
    assert (first["version"], first["start"], second["version"]) == ("default", 0, "new")
    assert (first["end"], second["end"]) == (second["start"], len(reply["output_ids"]))
    assert matches(references["default"], reply, first["end"] - 1, first["end"])
    assert not matches(references["default"], reply, first["end"], first["end"] + 1)
    assert matches(references["one"], reply, first["end"]) == (running == "recompute")


def test_a_transaction_is_atomic(server, keyless, import_root, references):
    new = tensors_of(import_root / "one")
    halves = [dict(list(new.items())[start::2]) for start in range(2)]

    def check(action="checksum"):
        return keyless.post("/weights_checker", json={"action": action})

    old = check("snapshot").json()["per_engine_checksum"]
    assert keyless.post("/begin_weight_update", json={}).status_code == 200
    assert keyless.post("/begin_weight_update", json={}).status_code == 400
    for half in halves:
        assert (
            keyless.post(FROM_TENSORS, json=payload(half, weight_version="whole")).status_code
            == 200
        )
        assert_serves(server, "default", references["default"].logprobs)
    assert server.state()["num_used_tokens"] > 0  # It is staged in the KV pool.
    assert keyless.post("/release_memory_occupation").status_code == 400
    staged = check().json()["per_engine_checksum"]
    assert staged != old
    assert check("compare").status_code == 400
    assert keyless.post("/end_weight_update", json={}).status_code == 200
    assert_serves(server, "whole", references["one"].logprobs)
    assert server.get("/weight-versions/whole")["checksum"] == staged

    keyless.post("/pause_generation")
    other = tensors_of(import_root / "two", UP)
    assert keyless.post(FROM_TENSORS, json=payload(other, weight_version="late")).status_code == 200
    assert_serves(server, "whole", references["one"].logprobs)  # It waits out the deadline.
    assert keyless.post(FROM_TENSORS, json=payload(other, weight_version="late")).status_code == 400
    assert keyless.post("/continue_generation").status_code == 400
    relabelled = keyless.post("/update_weight_version", json={"new_version": "renamed"})
    assert relabelled.json()["new_version"] == "renamed"
    assert_serves(server, "renamed", references["one"].logprobs)


def test_a_call_that_fails_before_the_engine_drops_its_transaction(
    server, keyless, import_root, references
):
    part = payload(tensors_of(import_root / "one", UP), weight_version="part")
    shapes = {"names": [UP], "dtypes": ["float32"], "shapes": [["x"]]}

    def unawaited():
        body = {"version": "unawaited", "model_path": str(import_root / "none")}
        response = server.admin.post("/weight-versions?wait=false", json=body)
        wait_for(lambda: server.get("/weight-versions/unawaited")["status"] == "failed")
        return response

    for status, call in [
        (400, lambda: keyless.post(FROM_DISK, json={"model_path": str(import_root / "none")})),
        (400, lambda: keyless.post(FROM_TENSORS, json=part | {"load_format": "direct"})),
        (400, lambda: keyless.post(FROM_TENSORS, content=b"{")),
        (400, lambda: keyless.post("/update_weights_from_distributed", json=shapes)),
        (400, lambda: keyless.post("/update_weight_version", json={})),
        (413, lambda: server.admin.post("/weight-versions", content=bytes(1 << 25))),
        (404, lambda: server.admin.post("/weight-versions/none/activate")),
        (202, unawaited),
    ]:
        keyless.post("/pause_generation")
        assert keyless.post(FROM_TENSORS, json=part).status_code == 200
        assert call().status_code == status
        assert "dropped" in keyless.post("/continue_generation").json()["message"]
        assert_serves(server, "default", references["default"].logprobs)

    keyless.post("/pause_generation")
    assert keyless.post(FROM_TENSORS, json=part).status_code == 200
    assert keyless.post(FROM_TENSORS, json=part, headers=bearer("wrong")).status_code == 401
    assert server.http.post(FROM_TENSORS, json=part).status_code == 403
    assert keyless.post("/get_weights_by_name", json={}).status_code == 400
    assert keyless.post("/continue_generation").status_code == 200
    assert probe(server)[0] == "part"


def test_a_new_begin_inside_a_pause_starts_afresh(server, keyless, import_root, references):
    keyless.post("/pause_generation")
    for tensors, status in ({"z": torch.zeros(1)}, 400), (tensors_of(import_root / "one"), 200):
        assert keyless.post("/begin_weight_update").status_code == 200
        body = payload(tensors, weight_version="retried")
        assert keyless.post(FROM_TENSORS, json=body).status_code == status
        assert keyless.post("/end_weight_update").status_code == status
    assert keyless.post("/continue_generation").status_code == 200
    assert_serves(server, "retried", references["one"].logprobs)


def test_an_abandoned_transaction_does_not_block_a_rollback(server, keyless, references):
    server.create("/weight-versions", version="regretted", model_path="one")
    keyless.post("/pause_generation")
    assert keyless.post(FROM_DISK, json={"model_path": "two"}).status_code == 200
    assert_serves(server, "regretted", references["one"].logprobs)  # It waits out the deadline.
    assert server.admin.post("/weight-versions/default/activate").status_code == 200
    assert keyless.post(FROM_DISK, json={"model_path": "two"}).status_code == 400
    assert keyless.post("/continue_generation").status_code == 400
    assert_serves(server, "default", references["default"].logprobs)


@pytest.mark.long
def test_staging_leaves_pages_for_the_request_that_it_waits_for(tiny, tmp_path):
    changed = perturbed(tiny, tmp_path / "changed", 0)
    flags = "--import-root", changed, "--max-total-tokens", 1376, "--weight-update-timeout", 20
    with Server(tiny, tmp_path, *flags) as server:
        admin = bearer(ADMIN_KEY)
        assert server.http.post("/begin_weight_update", headers=admin).status_code == 200
        server.create("/weight-versions", version="new", model_path=str(changed))
        assert len(rollout(server.http, 460)["output_ids"]) == 460
        assert server.http.post("/end_weight_update", headers=admin).status_code == 200
        assert_serves(server, "new", Reference(changed).logprobs)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_each_pause_mode(server, keyless, references, mode):
    with ThreadPoolExecutor() as pool:
        old = pool.submit(rollout, keyless, rid="old")
        server.await_running(1)
        keyless.post("/pause_generation", json={"mode": mode})
        state = server.state()
        is_in_place = mode == "in_place"
        assert state["num_running_reqs"] == (1 if is_in_place else 0)
        assert (state["num_used_tokens"] > 0) == is_in_place
        new = pool.submit(rollout, keyless, 5)
        num_requests = 1 if mode == "abort" else 2
        wait_for(lambda: keyless.get("/get_load").json()[0]["num_reqs"] == num_requests)
        assert server.get("/status")["state"] == "paused"
        assert keyless.get("/health").status_code == 200
        assert not new.done()
        keyless.post("/continue_generation")
        assert matches(references["default"], new.result())
        keyless.post("/abort_request", json={"rid": "old"})
    assert old.result()["meta_info"]["num_retractions"] == (1 if mode == "retract" else 0)
    assert last_tokens_match(references["default"], old.result())


def test_held_requests_start_as_one_batch(server, keyless):
    def num_prefill_steps():
        lines = keyless.get("/metrics").text.splitlines()
        (line,) = [x for x in lines if x.startswith("appliance_step_rows_count") and "prompt" in x]
        return float(line.split()[-1])

    keyless.post("/hold_requests")
    before = num_prefill_steps()
    with ThreadPoolExecutor(5) as pool, send_and_hold(server, endless_body()) as abandoned:
        replies = [pool.submit(rollout, keyless, 3) for _ in range(5)]
        wait_for(lambda: server.state()["num_waiting_reqs"] == 6)
        abandoned.close()
        wait_for(lambda: server.state()["num_waiting_reqs"] == 5)
        keyless.post("/release_requests")
    assert [len(reply.result()["output_ids"]) for reply in replies] == [3] * 5
    assert num_prefill_steps() == before + 1


def test_release_update_and_resume_as_verl_does(server, keyless, base, import_root, references):
    folder = save_adapter(base, import_root / "sleeper")
    server.create("/adapters", name="sleeper", source="sleeper", pinned=True)
    probe(server, lora_path="sleeper")
    with ThreadPoolExecutor() as pool:
        old = pool.submit(rollout, keyless, rid="old")
        server.await_running(1)
        assert keyless.post("/release_memory_occupation", json={}).text == "null"
        assert server.get("/status")["state"] == "asleep"
        assert keyless.get("/ready").status_code == 503
        assert (
            keyless.post(FROM_TENSORS, json=payload(tensors_of(import_root / "one"))).status_code
            == 400
        )
        assert keyless.get("/resume_memory_occupation").text == "null"
        assert_serves(server, "default", adapted(base, folder).logprobs, lora_path="sleeper")
        keyless.post("/abort_request", json={"rid": "old"})
    assert last_tokens_match(references["default"], old.result())
    keyless.post("/release_memory_occupation", json={"tags": ["kv_cache", "weights"]})
    keyless.post("/resume_memory_occupation", json={"tags": ["weights"]})
    body = payload(tensors_of(import_root / "two"), weight_version="2")
    assert keyless.post(FROM_TENSORS, json=body).status_code == 200
    keyless.post("/resume_memory_occupation", json={"tags": ["kv_cache"]})
    assert_serves(server, "2", references["two"].logprobs)


def test_token_ids_and_the_version_on_openais_routes(server):
    _, tokens, _ = probe(server)
    fields = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    for route, prompt in (
        ("completions", {"prompt": PROMPT}),
        ("chat/completions", {"input_ids": PROMPT}),
    ):
        reply = server.post(f"/v1/{route}", **prompt | fields)
        assert reply["choices"][0]["prompt_token_ids"] == PROMPT
        assert reply["choices"][0]["token_ids"] == tokens
        chunks = server.post(f"/v1/{route}", **prompt | fields, stream=True)
        assert [t for chunk in chunks for t in chunk["choices"][0].get("token_ids", [])] == tokens
        assert chunks[0]["choices"][0]["prompt_token_ids"] == PROMPT
        assert chunks[-1]["metadata"] == reply["metadata"] == {"weight_version": "default"}
