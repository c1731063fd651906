"""Steps for each kind of CUDA graph, and a stand-in for the graphs on CPU ranks."""

import zlib
from contextlib import nullcontext

import pytest
import torch

from appliance.engine.rank import LoadedRank
from appliance.runner.cuda_graphs import GraphRunner
from appliance.runner.kv_pools import KVPools
from tests.support.engine import ask, generate, random_prompt


def run_recurring_steps(engine, prefix_length, **fields):
    """Runs prefills of one shape, and then decodes that share a prefix.

    Returns the requests and their replies.
    """
    prefix = random_prompt(prefix_length, 99)
    batches = [[ask(random_prompt(40, seed), 3) | fields] for seed in range(12)]
    batches.append([ask(prefix, 2)])
    batches.append([ask([*prefix, 3 + index], 8) for index in range(16)])
    requests = [request for batch in batches for request in batch]
    return requests, [reply for batch in batches for reply in generate(engine, batch)]


def record_replays(monkeypatch):
    """Returns a set that gets the kind of each graph that this process replays."""
    kinds = set()
    replay = GraphRunner._replay

    def recording(graphs, shape):
        # The key has two numbers for the prefills, and one for the shared prefixes.
        names = "decode", "shared prefix", "whole prefill", "whole prefill"
        kinds.add("piecewise" if shape.is_piecewise else names[len(shape.attention_key)])
        return replay(graphs, shape)

    monkeypatch.setattr(GraphRunner, "_replay", recording)
    return kinds


def simulate_graphs(monkeypatch=None):
    """Gives this process's CPU rank graphs, whose replay runs the pass as it was captured.

    As with NCCL, the ranks of a stage must capture and replay the same graphs together.
    """
    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    plan_attention = KVPools.plan_attention
    runner_builder = LoadedRank.runner_builder
    communicators = []

    def noting_the_communicator(rank):
        communicators.append(rank.communicator)
        return runner_builder(rank)

    def assert_ranks_agree(*action):
        (communicator,) = communicators
        digest = zlib.crc32(repr(action).encode())
        total = communicator.all_reduce(torch.tensor([digest]))
        assert total.item() == digest * communicator.parallel.tp_size, action

    def keyed(kv, plan, num_decode_rows, **options):
        plan_attention(kv, plan, num_decode_rows, **options)
        num_prefills = len(plan.query_lens[num_decode_rows:])
        return (num_decode_rows, num_prefills) if num_prefills else ()

    def capture(graphs, shape, lora):
        assert_ranks_agree("capture", shape)
        graphs._captures[shape] = lora

    def replay(graphs, shape):
        assert_ranks_agree("replay", shape)
        lora = graphs._captures[shape]
        attend = graphs._kv.attend
        return graphs._forward_pass.run(
            shape.num_tokens, shape.num_kept_rows, lora=lora, attend=attend
        )

    monkeypatch.setattr(LoadedRank, "runner_builder", noting_the_communicator)
    monkeypatch.setattr(KVPools, "plan_attention", keyed)
    monkeypatch.setattr(GraphRunner, "_capture", capture)
    monkeypatch.setattr(GraphRunner, "_replay", replay)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in "Stream", "synchronize", "current_blas_handle", "graph_pool_handle":
        monkeypatch.setattr(torch.cuda, name, lambda **_: None)
