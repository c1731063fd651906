"""SGLang's entry points leave inference open, and nothing else."""

import re
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from appliance.frontend.api.grpc.server import SCHEDULER
from tests.support.gateways import Scheduler, grpc_status
from tests.support.server import ADMIN_KEY, ROOT, bearer, environment, wait_for
from tests.support.weights import UP, payload, tensors_of

HTTP = "sglang.launch_server"
GRPC = "sglang.srt.entrypoints.grpc_server"
SHORT = {"input_ids": [7], "sampling_params": {"max_new_tokens": 1}}


@contextmanager
def launch(module, model, folder, *flags):
    """Yields a client with no key, and the gRPC address."""
    flags = ["--model-path", model, "--port", 0, "--admin-port", 0, "--data-dir", folder, *flags]
    env = environment(PYTHONPATH=f"{ROOT}:{ROOT / 'ops/container'}", OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", module, "--device", "cpu", *map(str, flags)]
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as run:
        try:
            wait_for(lambda: "Try it" in log.read_text() or run.poll() is not None, 500)
            assert run.poll() is None, log.read_text()
            url = re.search(r"Ready in .*? at (http://[\d.:]+)", log.read_text())[1]
            with httpx.Client(base_url=url, timeout=120) as keyless:
                yield keyless, re.search(r"gRPC is at (\S+)", log.read_text())[1]
        finally:
            run.terminate()


def is_open(declared):
    return not declared["x-scopes"] or "inference" in declared["x-scopes"]


def assert_only_inference_is_open(keyless, address, admin_key):
    closed = set()
    for path, operations in keyless.get("/openapi.json").json()["paths"].items():
        for method, declared in operations.items():
            for headers in {}, bearer("EMPTY"), {"x-relayed-trusted": "1"}:
                url = re.sub(r"{.*?}", "x", path)
                status = keyless.request(method, url, json={}, headers=headers).status_code
                assert (status == 401, status == 403) == (not is_open(declared), False), path
            if not is_open(declared):
                closed.add(path)
    assert {"/update_weights_from_disk", "/flush_cache", "/load_lora_adapter"} <= closed
    assert keyless.post("/abort_request", json={"abort_all": True}).status_code == 401
    assert keyless.post("/generate", json=SHORT).status_code == 200
    assert keyless.get("/v1/files").status_code == 200
    assert keyless.get("/v1/me/usage").status_code == 404  # It would show every guest's users.
    assert keyless.post("/flush_cache", headers=bearer(admin_key)).status_code == 200

    with Scheduler(address, None) as scheduler:
        for name, method in SCHEDULER.items():
            code, _ = grpc_status(getattr(scheduler, name))
            assert (code == "UNAUTHENTICATED") == (not is_open(method.declared)), name
        assert scheduler.complete([7]).completion_tokens == 8
    with Scheduler(address, admin_key) as scheduler:
        assert scheduler.FlushCache().success


def test_only_the_admin_key_replaces_the_weights(tiny, tmp_path):
    flags = "--admin-api-key", ADMIN_KEY, "--grpc-port", 0
    update = "/update_weights_from_tensor"
    body = payload(tensors_of(tiny, UP), weight_version="new")
    with launch(HTTP, tiny, tmp_path, *flags) as (keyless, address):
        assert_only_inference_is_open(keyless, address, ADMIN_KEY)
        assert keyless.post(update, json=body).status_code == 401
        assert keyless.get("/get_weight_version").json()["weight_version"] == "default"
        assert keyless.post(update, json=body, headers=bearer(ADMIN_KEY)).status_code == 200
        assert keyless.get("/get_weight_version").json()["weight_version"] == "new"

        keys = (tmp_path / "admin.url").read_text().strip() + "/admin/v1/keys"
        soon = datetime.now(UTC) + timedelta(seconds=3)
        fields = {"name": "brief", "expires_at": soon.isoformat()}
        expiring = bearer(httpx.post(keys, json=fields, headers=bearer(ADMIN_KEY)).json()["secret"])
        wait_for(lambda: keyless.get("/v1/files", headers=expiring).status_code == 401, 20)


@pytest.mark.long
@pytest.mark.parametrize(("module", "flags"), [(HTTP, ["--grpc-port", 0]), (GRPC, [])])
def test_with_no_key_flag_control_needs_the_key_that_was_made(module, flags, tiny, tmp_path):
    with launch(module, tiny, tmp_path, *flags) as (keyless, address):
        admin_key = (tmp_path / "admin.key").read_text().strip()
        assert_only_inference_is_open(keyless, address, admin_key)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "inference", "control"),
    [
        (["--no-auth"], 200, 200),
        (["--trusted-network", "127.0.0.1"], 200, 200),
        (["--api-key", "secret"], 401, 401),
    ],
)
def test_an_explicit_flag_decides(flags, inference, control, tiny, tmp_path):
    with launch(GRPC, tiny, tmp_path, *flags) as (keyless, _):
        assert keyless.post("/generate", json=SHORT).status_code == inference
        assert keyless.post("/flush_cache").status_code == control
