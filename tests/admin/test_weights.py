"""The active weight version, through restarts of the engine and of the server."""

import shutil

import pytest
from safetensors.torch import save_file

from tests.support.models import Reference
from tests.support.server import ADMIN_KEY, Server, bearer, free_port, wait_for
from tests.support.weights import UP, assert_serves, payload, perturbed, tensors_of


@pytest.mark.long
def test_the_active_version_outlasts_a_restart_or_its_loss_is_reported(tiny, new_url, tmp_path):
    folders = {name: perturbed(tiny, tmp_path / name, ord(name)) for name in "ab"} | {"": tiny}
    expected = {name: Reference(folder).logprobs for name, folder in folders.items()}
    flags = "--database-url", new_url(), "--import-root", tmp_path

    def post(path, **body):
        return server.http.post(path, json=body, headers=bearer(ADMIN_KEY)).status_code

    def push(name, label, *names):
        return post(
            "/update_weights_from_tensor",
            **payload(tensors_of(folders[name], *names), weight_version=label),
        )

    def restart_engine(count):
        server.kill("engine")
        wait_for(lambda: server.restarts("engine") == count)

    with Server(tiny, tmp_path, *flags) as server:
        server.create("/weight-versions", version="disk", model_path="a")
        group = {"name": "g", "master_address": "127.0.0.1", "master_port": free_port()}
        server.admin.post("/weight-groups?wait=false", json=group)
        assert (post("/begin_weight_update"), push("b", "half", UP)) == (200, 200)
        restart_engine(1)
        assert server.get("/weight-groups/g")["status"] == "lost"
        assert (push("b", "half", UP), post("/end_weight_update")) == (400, 400)
        assert_serves(server, "disk", expected["a"])
        assert push("b", "network") == 200
    with Server(tiny, tmp_path, *flags, "--weight-snapshots", 2) as server:
        assert_serves(server, "default", expected[""])
        assert "WEIGHTS LOST" in server.log
        assert "'network'" in server.get("/status")["weights_warning"]
        assert "appliance_weights_lost{" in server.http.get("/metrics").text
        wait_for(lambda: server.get("/audit", action="weights.restore")["data"])
        assert [push("a", "s1", UP), push("a", "s2"), push("b", "s3")] == [200] * 3
        assert server.get("/status")["weights_warning"] is None
        restorable = {v["version"]: v["restorable"] for v in server.get("/weight-versions")["data"]}
        assert [name for name, is_restorable in restorable.items() if is_restorable] == [
            "s3",
            "s2",
            "disk",
            "default",
        ]
        assert len(restorable) == 6
        restart_engine(1)
        assert_serves(server, "s3", expected["b"])
        assert server.admin.post("/weight-versions/s2/activate").status_code == 200
        assert_serves(server, "s2", expected["a"])
        assert server.admin.post("/weight-versions/disk/activate").status_code == 200
        shutil.copy(folders["b"] / "model.safetensors", folders["a"])
        restart_engine(2)
        assert_serves(server, "default", expected[""])
        assert "changed" in server.get("/status")["weights_warning"]


def kill_engine(server):
    before = server.restarts("engine")
    server.kill("engine")
    wait_for(lambda: server.restarts("engine") > before)


@pytest.mark.long
def test_a_restart_never_commits_the_rest_of_an_interrupted_transaction(tiny, new_url, tmp_path):
    complete = perturbed(tiny, tmp_path / "whole", 0)
    part = tensors_of(complete, UP)
    save_file(part, tmp_path / "part.safetensors")
    disk = "/update_weights_from_disk", {"model_path": str(tmp_path / "part.safetensors")}
    tensors = "/update_weights_from_tensor", payload(part)

    def post(path, body=None):
        return server.http.post(path, json=body, headers=bearer(ADMIN_KEY)).status_code

    with Server(tiny, tmp_path, "--database-url", new_url(), "--import-root", tmp_path) as server:
        for before, end in [
            ([("/begin_weight_update",), disk], "/end_weight_update"),
            ([("/pause_generation",)], "/continue_generation"),
        ]:
            server.create("/weight-versions", version=end[1:], model_path="whole")
            assert {post(*call) for call in before} == {200}
            kill_engine(server)
            assert (post(*disk), post(*tensors)) == (400, 400)
            assert_serves(server, end[1:], Reference(complete).logprobs)
            assert server.admin.post("/weight-versions/default/activate").status_code == 200
            assert (post(*tensors), post(end)) == (400, 400)
            assert_serves(server, "default", Reference(tiny).logprobs)
            assert post(*tensors) == 200


@pytest.mark.long
def test_other_weights_in_the_first_files_are_another_version(tiny, new_url, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    other = perturbed(tiny, tmp_path / "other", 0)

    def restart_with(folder):
        shutil.copy(folder / "model.safetensors", model / "draft")
        (model / "draft").replace(model / "model.safetensors")
        kill_engine(server)
        return server.get("/status")["weights_warning"]

    with Server(model, tmp_path, "--database-url", new_url(), "--import-root", other) as server:
        first = server.get("/weight-versions/default")
        assert (restart_with(tiny), server.get("/weight-versions")["data"]) == (None, [first])
        assert "no longer hold 'default'" in restart_with(other)
        new, old = server.get("/weight-versions")["data"]
        assert old == first | {"active": False, "restorable": False}
        assert_serves(server, f"default-{new['checksum'][:8]}", Reference(other).logprobs)
        assert server.admin.post("/weight-versions/default/activate").status_code == 409
        assert restart_with(tiny) is None
        assert server.get("/weight-versions/default") == first
        server.create("/weight-versions", version="tuned", model_path=str(other))
        assert restart_with(tiny) is None
        assert_serves(server, "tuned", Reference(other).logprobs)
