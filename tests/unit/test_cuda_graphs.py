"""Which graphs are recorded and replayed. A stand-in takes the place of CUDA's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from msgspec import msgpack

from appliance.layers.context import ForwardBuffers
from appliance.protocol.plan import Plan, Prefix
from appliance.protocol.workers import Step
from appliance.runner import cuda_graphs
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.graph_sizes import GraphSizes


@pytest.fixture
def new_graphs(monkeypatch):
    """Makes a rank's `GraphRunner`. `played` gets an item for each graph that is replayed."""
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

    def new(tile_size=1, **options):
        kv = SimpleNamespace(
            batch=SimpleNamespace(ids=torch.zeros(16)),
            layer_caches={},
            attend=id,
            plan_attention=lambda plan, num_decode_rows, **_: (
                *(length // tile_size for length in plan.query_lens[num_decode_rows:]),
                *(prefix.length for prefix in plan.prefixes),
            ),
        )
        graphs = cuda_graphs.GraphRunner(ForwardPass(model, kv, ForwardBuffers()), **options)
        graphs.capture_all(GraphSizes(decode=[2], prefill=[16]))
        graphs.played = played
        return graphs

    return new


def replays(graphs, plan):
    """Runs a step, and gives the number of graphs that it replayed."""
    graphs.played.clear()
    graphs.run(plan, plan.num_tokens + sum(graphs.sizes.padding(plan)))
    return len(graphs.played)


def run_on_both(first, worker, plan):
    """Runs a step on rank 0 and on a worker rank, and gives the graphs that each replayed."""
    num_tokens = plan.num_tokens + sum(first.sizes.padding(plan))
    choice = first.choose(plan, num_tokens, has_lora=False)
    step = msgpack.decode(msgpack.encode(Step.from_plan(plan, choice)), type=Step)
    worker.follow(step.graph, step.to_plan())
    counts = []
    for graphs, named in (first, choice), (worker, step.graph):
        graphs.played.clear()
        graphs.launch(named, None)
        counts.append(len(graphs.played))
    return tuple(counts)


def mixed():
    return Plan(slots=[0, 1], query_lens=[1, 9], seq_lens=[5, 9], prefill_pages=[[1]])


def decodes(seq_len, prefixes=()):
    return Plan(slots=[0, 1], query_lens=[1, 1], seq_lens=[seq_len] * 2, prefixes=list(prefixes))


def shared(length):
    return decodes(500, [Prefix(length, [0, 1])])


def test_a_mixed_step_that_recurs_becomes_one_graph(new_graphs):
    graphs = new_graphs()
    assert [replays(graphs, mixed()) for _ in range(10)] == [3] * 8 + [1, 1]


def test_ranks_that_attend_differently_keep_to_the_graphs_that_all_have(new_graphs):
    first, worker = new_graphs(ranks_attend_alike=False), new_graphs(tile_size=2)
    assert [run_on_both(first, worker, mixed()) for _ in range(10)] == [(3, 3)] * 10


def test_the_oldest_keyed_graph_gives_way_and_a_plain_one_never(new_graphs):
    graphs = new_graphs()
    lengths = 128, 128, 256, 384, 256, 128
    assert [replays(graphs, shared(length)) for length in lengths] == [0, 1, 0, 0, 1, 0]
    assert replays(graphs, decodes(5)) == 1


def test_a_worker_rank_captures_and_evicts_by_rank_0s_history_and_not_its_own(new_graphs):
    first, worker = new_graphs(), new_graphs()
    for _ in range(6):
        replays(first, mixed())
    assert [run_on_both(first, worker, mixed()) for _ in range(3)] == [(3, 3), (3, 3), (1, 1)]
    for length in 128, 256, 384:
        assert run_on_both(first, worker, shared(length)) == (0, 0)
    assert list(worker._captures) == list(first._captures)
    assert run_on_both(first, worker, shared(256)) == (1, 1)


def test_a_worker_rank_refuses_a_graph_that_does_not_suit_its_attention(new_graphs):
    first, worker = new_graphs(), new_graphs(tile_size=2)
    for _ in range(7):
        run_on_both(first, worker, mixed())
    with pytest.raises(RuntimeError, match=r"rank 0 named .*\(9,\).* has the key \(4,\)"):
        run_on_both(first, worker, mixed())
