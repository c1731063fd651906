"""What an MoE model with sliding-window layers adds to the API."""

from base64 import b64decode

import numpy as np
import pytest
import torch

from tests.support.families import save_family
from tests.support.server import Server, endless_body, send_and_hold, wait_for


def gauges(server, *names):
    lines = (line.split() for line in server.http.get("/metrics").text.splitlines())
    found = {line[0].partition("{")[0]: line[-1] for line in lines}
    return [float(found[f"sglang:{name}"]) for name in names]


@pytest.mark.long
def test_routed_experts_and_both_pools(tmp_path):
    model = save_family(tmp_path / "model", "gpt-oss", max_position_embeddings=200_000).model
    flags = "--enable-return-routed-experts", "--swa-full-tokens-ratio", 0.01
    with Server(tmp_path / "model", tmp_path, *flags, "--max-total-tokens", 110_000) as server:
        prompt = list(range(5, 50))
        flag = {"return_routed_experts": True}
        params = {"max_new_tokens": 9, "ignore_eos": True, "temperature": 0}
        reply = server.post("/generate", input_ids=prompt, sampling_params=params, **flag)
        routed_experts = reply["meta_info"]["routed_experts"]
        out = model(torch.tensor([prompt + reply["output_ids"][:-1]]), output_router_logits=True)
        expected = torch.stack(out.router_logits, 1).topk(2).indices
        assert (
            np.frombuffer(b64decode(routed_experts), np.int32).tolist()
            == expected.flatten().tolist()
        )
        fields = {"max_tokens": 9, "ignore_eos": True, "temperature": 0, "stream": True}
        events = server.post("/v1/completions", prompt=prompt, **fields, **flag)
        assert events[-1]["choices"][0]["routed_experts"] == routed_experts

        with send_and_hold(server, endless_body(prompt=3000)):
            wait_for(lambda: server.state()["num_used_tokens"] > 3100)
            names = "swa_used_tokens", "swa_token_usage", "full_token_usage", "token_usage"
            window_tokens, *usages, usage = gauges(server, *names)
        assert 21 <= window_tokens <= 64
        assert usage == max(usages) and min(usages) > 0
