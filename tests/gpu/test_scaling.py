"""Ranks that share one GPU over gloo, and the copies of KV offloading."""

import pytest
import torch

from appliance.config.kv_sharing import OffloadConfig
from appliance.config.parallel import BalanceConfig
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.gpu import SHAPE, load_references
from tests.support.models import save_model
from tests.support.offloading import AUTOMATIC
from tests.support.ranks import start_ranks
from tests.support.server import wait_for

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
ON_GPU = {"device": "cuda", "slots": 16, "max_total_tokens": 4096, "step_tokens": 512}


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 2},
        {"pp_size": 2},
        {"tp_size": 2, "attn_dp_size": 2},
        {"tp_size": 2, "ep_size": 2, "num_redundant_experts": 2},
    ],
    ids=str,
)
def test_ranks_are_as_near_float32_as_transformers_bfloat16_is(sizes, tmp_path):
    has_experts = "ep_size" in sizes  # Each token takes all, so that no rounding changes a choice.
    kind, more = ("qwen3_moe", EXPERTS) if has_experts else ("llama", {})
    model = save_model(tmp_path, kind, **SHAPE | more)
    exact, rounded = load_references(model)
    requests = [ask(random_prompt(1 + 131 * i, i), 24, prompt_from=0) for i in range(6)]
    balance = BalanceConfig(interval=5) if has_experts else None
    with start_ranks(sizes, model, balance=balance, memory_fraction=0.1, **ON_GPU) as engine:
        replies = generate(engine, requests, steps_between=2)
    ours, theirs = [], []
    for fields, reply in zip(requests, replies, strict=True):
        tokens = fields["prompt"] + reply.tokens
        truth = exact.logprobs(tokens)
        ours.append((torch.tensor(reply.logprobs) - truth).abs())
        theirs.append((rounded.logprobs(tokens) - truth).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"error: ours {ours.mean():.4f}, transformers {theirs.mean():.4f}")
    assert ours.mean() < 1.2 * theirs.mean()


def test_a_prefix_from_host_memory_gives_what_it_gave_on_the_device(tmp_path):
    engine = start_engine(save_model(tmp_path, **SHAPE), offload=OffloadConfig(ratio=4), **ON_GPU)
    requests = [ask(random_prompt(3009, seed), 8) for seed in range(3)]
    on_device = []
    for fields in requests:
        generate(engine, [fields])  # Caches the prompt, and evicts the one before it.
        on_device += generate(engine, [fields])
    for fields, expected in zip(requests, on_device, strict=True):
        (reply,) = generate(engine, [fields])
        assert reply.last.cached_tokens == expected.last.cached_tokens == 3008
        assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.parametrize("sizes", [{}, {"tp_size": 2}], ids=["one rank", "two ranks"])
def test_the_default_host_tier_grows_and_shrinks_beside_steps(sizes, tmp_path, monkeypatch):
    free_bytes = [64 << 30]
    monkeypatch.setattr("appliance.kv_cache.offload.host_slots._SEGMENT_BYTES", 1 << 20)
    monkeypatch.setattr(
        "appliance.engine.kv_sharing.free_and_total_on_host", lambda: (free_bytes[0], 0)
    )
    requests = [ask(random_prompt(3009, seed), 8) for seed in range(2)]
    with start_ranks(sizes, save_model(tmp_path, **SHAPE), offload=AUTOMATIC, **ON_GPU) as engine:
        table = engine.offloader.store.table
        engine.offloader.resizer.start()
        for _ in range(2):
            on_device = []
            for fields in requests:
                for _ in range(4):  # Each time, more is saved. Recurring shapes are captured too.
                    (reply,) = generate(engine, [fields])
                    engine.loop.drain()
                    wait_for(lambda: table.num_slots >= len(table) + 256)
                on_device.append(reply)
            for fields, expected in zip(requests, on_device, strict=True):
                (reply,) = generate(engine, [fields])
                assert reply.last.cached_tokens == expected.last.cached_tokens == 3008
                assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
            free_bytes[0] = 0
            while table.num_slots:
                generate(engine, requests)
            free_bytes[0] = 64 << 30
