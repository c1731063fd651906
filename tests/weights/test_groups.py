"""Updates over gloo, from trainers that are processes of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import endless_body, free_port, send_and_hold, wait_for
from tests.support.trainer import HUGE, Trainer
from tests.support.weights import NORM, PROMPT, UP, assert_serves

pytestmark = pytest.mark.long


@pytest.fixture
def trainer(base):
    with Trainer(base) as trainer:
        yield trainer


def logprobs_of(trainer):
    return lambda tokens: trainer.call("logprobs", tokens=tokens)


def group_status(server, name):
    return server.get(f"/weight-groups/{name}")["status"]


def test_slimes_sequence_of_calls(server, keyless, trainer, references):
    info = keyless.get("/server_info").json()
    assert (info["tp_size"], info["pp_size"], info["ep_size"]) == (1, 1, 1)
    assert info["disaggregation_mode"] == "null"
    assert (info["enable_memory_saver"], info["enable_return_routed_experts"]) == (False, False)
    assert info["disaggregation_bootstrap_port"] is None
    for stage in range(2):
        trainer.join(keyless, f"slime-pp_{stage}")
    names = list(trainer.call("describe"))
    params = {"max_new_tokens": 10**5, "ignore_eos": True, "no_stop_trim": True, "stop": None}
    rollout = {"input_ids": PROMPT, "return_logprob": True}
    rollout["sampling_params"] = params | {"spaces_between_special_tokens": False}
    label = "default"
    for step in "1", "2":
        with ThreadPoolExecutor() as pool:
            replies = [pool.submit(keyless.post, "/generate", json=rollout) for _ in range(3)]
            server.await_running(3)
            keyless.post("/abort_request", json={"abort_all": True})
            (load,) = keyless.get("/v1/loads?include=core").json()["loads"]
            assert (load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 0)
        for meta in (reply.result().json()["meta_info"] for reply in replies):
            assert (meta["finish_reason"]["type"], meta["weight_version"]) == ("abort", label)
        trainer.call("train", seed=int(step))
        assert keyless.post("/pause_generation", json={}).json()["status"] == "ok"
        assert keyless.get("/flush_cache").status_code == 200
        for index in range(0, len(names), 3):  # q, k and v arrive in different calls.
            load_format = {"load_format": "flattened_bucket"} if step == "2" else {}
            group = f"slime-pp_{index % 2}"
            response = trainer.push(
                keyless, group, names[index : index + 3], weight_version=step, **load_format
            )
            assert response.json()["success"], response.text
        assert server.get("/status")["weight_version"] == label
        assert keyless.get("/get_weight_version").json() == {"weight_version": step}
        staged = keyless.post("/get_weights_by_name", json={"name": UP, "truncate_size": 2})
        assert staged.json() == trainer.call("values", name=UP)
        assert keyless.post("/continue_generation", json={}).status_code == 200
        label = step
        assert_serves(server, label, logprobs_of(trainer))
    history = server.get("/weight-versions")["data"][:2]
    assert [(v["version"], v["active"], v["restorable"]) for v in history] == [
        ("2", True, False),
        ("1", False, False),
    ]
    assert server.admin.post("/weight-versions/1/activate").status_code == 409
    taken = keyless.post("/init_weights_update_group", json=trainer.join_body("slime-pp_0"))
    assert (taken.status_code, taken.json()["success"]) == (400, False)
    for stage, expected in (0, 200), (1, 200), (0, 400):
        body = {"group_name": f"slime-pp_{stage}"}
        assert keyless.post("/destroy_weights_update_group", json=body).status_code == expected


def test_a_wrong_name_or_shape_or_a_nan_changes_nothing_and_hangs_nobody(
    server, keyless, trainer, references
):
    trainer.join(keyless, "careless")
    trainer.call("train", seed=0)
    names = [UP, NORM]
    for cause, fields in [
        ("no tensor named", {"names": ["model.nothing", NORM]}),
        ("has shape", {"shapes": [[64, 96], [64]]}),
        ("of type", {"dtypes": ["int32", "float32"]}),
        ("NaN", {"fault": "nan"}),
        ("NaN", {"fault": "nan", "load_format": "flattened_bucket"}),
        ("NaN", {"fault": "too short"}),
    ]:
        fault = fields.pop("fault", None)
        for is_paused in False, True:
            if is_paused:
                keyless.post("/pause_generation", json={"mode": "in_place"})
                first_bucket = trainer.push(keyless, "careless", [NORM], weight_version="x")
                assert first_bucket.status_code == 200
            trainer.start(
                "send", group="careless", names=names, fault=fault, flat="load_format" in fields
            )
            body = {"names": names, "dtypes": ["float32"] * 2, "shapes": [[96, 64], [64]]} | fields
            response = keyless.post(
                "/update_weights_from_distributed", json=body | {"group_name": "careless"}
            )
            assert (response.status_code, trainer.result()) == (400, "sent")
            assert cause in response.json()["message"]
            if is_paused:
                assert trainer.push(keyless, "careless", [UP]).status_code == 400
                assert keyless.post("/continue_generation").status_code == 400
            assert_serves(server, "default", references["default"].logprobs)

    everything = trainer.call("describe")
    body = {"group": "careless", "names": [*everything], "shapes": [*everything.values()]}
    for label, expected in ("default", 409), ("by-admin", 201):
        trainer.start("send", group="careless", names=body["names"], fault=None, flat=False)
        fields = {"version": label, "dtypes": ["float32"] * len(everything)}
        assert server.admin.post("/weight-versions", json=body | fields).status_code == expected
        assert trainer.result() == "sent"
    trainer.call("train", seed=1)
    before = keyless.post("/weights_checker").json()["per_engine_checksum"]
    assert before == server.get("/weight-versions/by-admin")["checksum"]
    assert trainer.push(keyless, "careless", names, "too long").status_code == 400
    assert group_status(server, "careless") == "failed"
    assert keyless.post("/weights_checker").json()["per_engine_checksum"] == before


@pytest.mark.parametrize(
    "moment",
    [
        "between buckets",
        "between tensors",
        "inside a tensor",
    ],
)
def test_a_trainer_that_dies_leaves_the_old_weights_serving(
    server, keyless, trainer, references, moment
):
    trainer.join(keyless, "mortal")  # The name is free again each time.
    trainer.call("train", seed=0)
    with send_and_hold(server, endless_body()):
        server.await_running(1)
        keyless.post("/pause_generation", json={"mode": "in_place"})
        assert trainer.push(keyless, "mortal", [UP], weight_version="half").status_code == 200
        if moment == "between buckets":
            trainer.process.kill()
        elif moment == "between tensors":
            assert trainer.push(keyless, "mortal", [NORM, UP], "die").status_code == 400
        else:
            response = trainer.push(keyless, "mortal", [NORM], "die inside", shapes=[[HUGE]])
            assert response.status_code == 400
            assert "while receiving" in response.text
        assert_serves(
            server, "default", references["default"].logprobs
        )  # Nobody has said continue.
        assert group_status(server, "mortal") == "failed"
        assert server.state()["num_running_reqs"] == 1
    assert "dropped" in keyless.post("/continue_generation").json()["message"]


def test_a_trainer_that_destroys_its_group_must_continue_soon(server, keyless, trainer, references):
    def push_and_destroy(group, names):
        trainer.join(keyless, group)
        keyless.post("/pause_generation")
        assert trainer.push(keyless, group, names, weight_version=group).status_code == 200
        destroyed = keyless.post("/destroy_weights_update_group", json={"group_name": group})
        assert destroyed.status_code == 200

    trainer.call("train", seed=0)
    push_and_destroy("gone", [UP])
    assert_serves(server, "default", references["default"].logprobs)  # Nobody has said continue.
    assert "for 3 s after its group" in keyless.post("/continue_generation").json()["message"]
    push_and_destroy("prompt", list(trainer.call("describe")))
    assert keyless.post("/continue_generation").status_code == 200
    assert_serves(server, "prompt", logprobs_of(trainer))


def test_a_trainer_that_dies_before_joining_stalls_nothing(server, base, references):
    with Trainer(base) as trainer:
        trainer.kill()
    body = {
        "name": "absent",
        "master_address": "127.0.0.1",
        "master_port": free_port(),
        "timeout_seconds": 1,
    }
    assert server.admin.post("/weight-groups?wait=false", json=body).status_code == 202
    assert server.admin.post("/weight-groups", json=body).status_code == 409
    assert group_status(server, "absent") == "joining"
    assert_serves(server, "default", references["default"].logprobs)
    wait_for(lambda: group_status(server, "absent") == "failed")
    assert server.admin.post("/weight-groups", json=body).status_code == 504
    for bad in (
        {"backend": "nccl"},
        {"rank_offset": 2},
        {"master_port": 0},
        {"master_address": "a b"},
    ):
        assert server.admin.post("/weight-groups", json=body | bad).status_code == 400
    assert server.admin.delete("/weight-groups/absent").status_code == 204
