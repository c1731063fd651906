"""Which graphs are recorded and replayed. A stand-in takes the place of CUDA's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from appliance.protocol.plan import Plan, Prefix
from appliance.runner import cuda_graphs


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
        "mem_get_info": lambda: (1 << 30, 1 << 30),
        "graph_pool_handle": list,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graphs, "_MOST_LATE", 2)
    network = SimpleNamespace(
        embed=lambda ids, lora: ids,
        forward=lambda x, layer_caches, lora, attend: [attend(0), attend(1)],
    )
    cache = SimpleNamespace(
        batch=SimpleNamespace(ids=[0] * 16),
        layer_caches=[],
        attend=id,
        plan=lambda plan, short: (*plan.counts[short:], *(p.length for p in plan.prefixes)),
    )
    recorder = cuda_graphs.ForwardPasses(network, cache)
    recorder.capture([2], [16])

    def step(plan, own=None):
        played.clear()
        recorder.run(plan, sum(plan.counts + recorder.padding(plan)), None, None, list, own)
        return len(played)

    return step


def mixed():
    return Plan([0, 1], [1, 9], [5, 9], [[1]])


def test_a_mixed_step_that_recurs_becomes_one_graph(replays):
    assert [replays(mixed()) for _ in range(10)] == [3] * 8 + [1, 1]


def test_lanes_keep_to_the_graphs_that_all_ranks_have(replays):
    assert [replays(mixed(), own=mixed()) for _ in range(10)] == [3] * 10


def test_the_oldest_late_graph_gives_way_and_a_plain_one_never(replays):
    def shared(length):
        return replays(Plan([0, 1], [1, 1], [500, 500], prefixes=[Prefix(length, [0, 1])]))

    assert [*map(shared, (128, 128, 256, 384, 256, 128))] == [0, 1, 0, 0, 1, 0]
    assert replays(Plan([0, 1], [1, 1], [5, 5])) == 1
