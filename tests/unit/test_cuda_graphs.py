"""Which graphs are recorded and replayed. A stand-in takes the place of CUDA's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from appliance.layers.context import ForwardBuffers
from appliance.protocol.plan import Plan, Prefix
from appliance.runner import cuda_graphs
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.graph_sizes import GraphSizes


@pytest.fixture
def replays(monkeypatch):
    """Runs a step, and gives the number of graphs that it replayed."""
    played = []
    graph = SimpleNamespace(
        capture_begin=lambda *_, **__: None, capture_end=list, replay=lambda: played.append(1)
    )
    for name, stand_in in {
        "CUDAGraph": lambda: graph,
        "Stream": dict,
        "stream": nullcontext,
        "synchronize": list,
        "current_blas_handle": list,
        "mem_get_info": lambda: (1 << 30, 1 << 30),
        "graph_pool_handle": list,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graphs, "_MAX_KEYED_GRAPHS", 2)
    model = SimpleNamespace(
        embed=lambda ids, lora: ids,
        forward=lambda hidden, context: [context.attend(0), context.attend(1)],
    )
    kv = SimpleNamespace(
        batch=SimpleNamespace(ids=torch.zeros(16)),
        layer_caches={},
        attend=id,
        plan_attention=lambda plan, num_decode_rows: (
            *plan.query_lens[num_decode_rows:],
            *(prefix.length for prefix in plan.prefixes),
        ),
    )
    graphs = cuda_graphs.GraphRunner(ForwardPass(model, kv, ForwardBuffers()))
    graphs.capture_all(GraphSizes(decode=[2], prefill=[16]))

    def step(plan, local_plan=None):
        played.clear()
        graphs.run(plan, plan.num_tokens + sum(graphs.sizes.padding(plan)), local_plan=local_plan)
        return len(played)

    return step


def mixed():
    return Plan(slots=[0, 1], query_lens=[1, 9], seq_lens=[5, 9], prefill_pages=[[1]])


def decodes(seq_len, prefixes=()):
    return Plan(slots=[0, 1], query_lens=[1, 1], seq_lens=[seq_len] * 2, prefixes=list(prefixes))


def test_a_mixed_step_that_recurs_becomes_one_graph(replays):
    assert [replays(mixed()) for _ in range(10)] == [3] * 8 + [1, 1]


def test_dp_attention_keeps_to_the_graphs_that_all_ranks_have(replays):
    assert [replays(mixed(), local_plan=mixed()) for _ in range(10)] == [3] * 10


def test_the_oldest_keyed_graph_gives_way_and_a_plain_one_never(replays):
    def shared(length):
        return replays(decodes(500, [Prefix(length, [0, 1])]))

    assert [*map(shared, (128, 128, 256, 384, 256, 128))] == [0, 1, 0, 0, 1, 0]
    assert replays(decodes(5)) == 1
