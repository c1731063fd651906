"""What a request keeps when its engine dies, and what it gets when none comes back."""

import json
import shutil
import time
from base64 import b64decode

import numpy as np
import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.families import save_family
from tests.support.server import (
    Server,
    bearer,
    endless_body,
    read_to_end,
    send_and_hold,
    wait_for,
)

pytestmark = pytest.mark.long


def await_more_tokens(server):
    def count():
        return sum(one["completion_tokens"] for one in server.get("/requests")["data"])

    before = count()
    wait_for(lambda: count() > before + 9)


def preempt(server):
    for route, body in ("/pause_generation", {"mode": "retract"}), ("/continue_generation", {}):
        server.http.post(route, json=body, headers=bearer(server.admin_key)).raise_for_status()
    await_more_tokens(server)


def reply_on(connection):
    return json.loads(read_to_end(connection).partition("\r\n\r\n")[2])


def test_a_reply_has_the_preemptions_and_routed_experts_of_both_engines(tmp_path):
    model = save_family(tmp_path / "model", "gpt-oss", max_position_embeddings=200_000).model
    flags = "--enable-return-routed-experts", "--max-total-tokens", 110_000
    body = endless_body(rid="one", return_routed_experts=True, input_ids=list(range(5, 50)))
    with Server(tmp_path / "model", tmp_path, *flags) as server:
        held = send_and_hold(server, body)
        await_more_tokens(server)
        preempt(server)
        server.kill("engine")
        wait_for(lambda: server.restarts("engine"))
        await_more_tokens(server)
        preempt(server)
        server.http.post("/abort_request", json={"rid": "one"}).raise_for_status()
        reply = reply_on(held)
    assert reply["meta_info"]["num_retractions"] == 2
    tokens = torch.tensor([body["input_ids"] + reply["output_ids"][:-1]])
    router_logits = torch.stack(model(tokens, output_router_logits=True).router_logits, 1)
    routed_experts = np.frombuffer(b64decode(reply["meta_info"]["routed_experts"]), np.int32)
    chosen = router_logits.gather(
        2, torch.tensor(routed_experts).long().view(*router_logits.shape[:2], 2)
    )
    torch.testing.assert_close(
        chosen, router_logits.topk(2).values, atol=1e-4, rtol=0
    )  # Ties may swap.


def test_a_deleted_adapter_is_kept_for_a_request_that_has_yet_to_be_sent_again(endless, tmp_path):
    with Server(endless, tmp_path, "--import-root", tmp_path) as server:
        source = str(save_adapter(endless, tmp_path / "a"))
        digest = server.create("/adapters", name="a", source=source)["digest"]
        copy = server.data / f"adapters/{digest}.safetensors"
        held = send_and_hold(server, endless_body(rid="one", lora_path="a"))
        await_more_tokens(server)
        assert server.admin.delete("/adapters/a").status_code == 204
        time.sleep(10)  # From now on, only its use keeps it.
        frontend = server.children()["front"]
        frontend.suspend()
        try:
            server.kill("engine")
            wait_for(lambda: server.restarts("engine"))
            time.sleep(2)  # Several sweeps, with an engine that has no request.
            assert copy.exists()
        finally:
            frontend.resume()
        server.await_running(1)
        await_more_tokens(server)
        server.http.post("/abort_request", json={"rid": "one"}).raise_for_status()
        assert reply_on(held)["meta_info"]["finish_reason"]["type"] == "abort"
        wait_for(lambda: not copy.exists())


def test_waiting_requests_fail_once_the_engine_keeps_failing_to_start(endless, tmp_path):
    model = shutil.copytree(endless, tmp_path / "model")
    with Server(model, tmp_path) as server:
        key = server.new_key()
        held = send_and_hold(server, endless_body(), key["secret"])
        await_more_tokens(server)
        (model / "model.safetensors").unlink()
        server.kill("engine")
        wait_for(lambda: server.get("/status")["state"] == "failed", 180)
        held.settimeout(20)
        reply = read_to_end(held)
        assert reply.startswith("HTTP/1.1 503") and "died for good" in reply
        assert server.usage(key)["aborted_requests"] == 1
