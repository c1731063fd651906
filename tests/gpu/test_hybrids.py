"""Hybrid models on the CUDA kernels, in graphs, with snapshots and drafts."""

import pytest
import torch

from appliance.config.cache_groups import StateLimits
from appliance.config.kv_sharing import OffloadConfig
from tests.support.engine import ask, generate, generate_while_resizing, random_prompt, start_engine
from tests.support.gpu import assert_as_near_as_bfloat16
from tests.support.hybrids import add_mtp, save_hybrid

ON_GPU = {"device": "cuda", "slots": 8, "step_tokens": 300}
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
SHAPE |= {"dtype": torch.bfloat16}
EXPERTS = {"moe_intermediate_size": 128}
DELTA = SHAPE | {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = SHAPE | EXPERTS | {"head_dim": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
SIZES = {
    "lfm2": SHAPE | {"block_multiple_of": 64},
    "lfm3": SHAPE | {"head_dim": 64},
    "qwen3.5": DELTA,
    "qwen3-next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen4 moe": DELTA
    | EXPERTS
    | {"shared_expert_intermediate_size": 128, "hc_lowrank": 64, "ple_embed_dim": 192}
    | {"indexer_head_dim": 64, "indexer_budget": 128},
    "nemotron-h latent": MAMBA
    | {"moe_shared_expert_intermediate_size": 128, "moe_latent_size": 64},
    "granite-h": SHAPE | {"mamba_d_state": 128, "shared_intermediate_size": 128},
}


def mixed_requests():
    prefix = random_prompt(400, 0)
    return [ask([*prefix[: 70 * i], i], 70, prompt_from=[None, 0][i % 2]) for i in range(6)]


@pytest.mark.parametrize("name", SIZES)
def test_each_family_cold_and_from_its_snapshots(name, tmp_path):
    save_hybrid(tmp_path, name, **SIZES[name])
    engine = start_engine(tmp_path, **ON_GPU)
    requests = mixed_requests()
    replies = generate(engine, requests, steps_between=2)
    next_turns = [
        ask(fields["prompt"] + reply.tokens, 20)
        for fields, reply in zip(requests, replies, strict=True)
    ]
    warm = generate(engine, next_turns)
    for fields, reply in zip(next_turns, warm, strict=True):
        assert reply.last.cached_tokens >= len(fields["prompt"]) - 64
    assert_as_near_as_bfloat16(tmp_path, requests + next_turns, replies + warm)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4 moe", "nemotron-h latent"])
def test_drafts(name, tmp_path):
    add_mtp(tmp_path, save_hybrid(tmp_path, name, **SIZES[name]).model)
    engine = start_engine(tmp_path, "NEXTN", **ON_GPU)
    requests = [ask(random_prompt(9 + 40 * i, i), 90, temperature=5.0, seed=i) for i in range(5)]
    replies = generate(engine, requests, steps_between=2)
    assert all(0 < reply.accepted < reply.drafts for reply in replies)
    scored = [
        ask(fields["prompt"] + reply.tokens, 8)
        for fields, reply in zip(requests, replies, strict=True)
    ]
    from_snapshots = generate(engine, scored)
    assert all(reply.last.cached_tokens for reply in from_snapshots)
    assert_as_near_as_bfloat16(tmp_path, scored, from_snapshots)


def test_a_snapshot_from_host_memory_gives_what_it_gave_on_the_device(tmp_path):
    save_hybrid(tmp_path, "qwen3.5", **DELTA)
    options = {"offload": OffloadConfig(ratio=8), "state_limits": StateLimits(max_states=9)}
    engine = start_engine(tmp_path, **ON_GPU | options)
    requests = [ask(random_prompt(409, seed), 8) for seed in range(3)]
    on_device = []
    for fields in requests:
        generate(engine, [fields])  # Takes the pool's one snapshot.
        on_device += generate(engine, [fields])
    for fields, expected in zip(requests, on_device, strict=True):
        (reply,) = generate(engine, [fields])
        assert reply.last.cached_tokens == expected.last.cached_tokens == 384
        assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.parametrize("name", ["lfm3", "qwen3.5", "qwen4 moe"])
def test_graphs_and_kernels_follow_pools_that_are_resized(name, tmp_path):
    save_hybrid(tmp_path, name, **SIZES[name])
    engine = start_engine(tmp_path, max_total_tokens=8192, min_request_tokens=512, **ON_GPU)
    requests = mixed_requests()
    replies = generate_while_resizing(engine, requests, [0.2, 6, 1])
    assert any(reply.last.preemptions for reply in replies)
    assert_as_near_as_bfloat16(tmp_path, requests, replies)
