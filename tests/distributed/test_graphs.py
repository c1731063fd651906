"""Ranks follow rank 0's choice of CUDA graphs. A stand-in takes the place of the graphs."""

import pytest

from appliance.protocol.request import Identity
from appliance.runner.graph_sizes import GraphSizes
from tests.support.engine import generate, start_engine
from tests.support.graphs import record_replays, run_recurring_steps, simulate_graphs
from tests.support.models import save_model
from tests.support.ranks import assert_same, start_ranks, with_adapter

pytestmark = pytest.mark.long
# Two layers, of which only the second has a window.
WINDOWS = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("layout", "windows", "attend_alike"),
    [
        ({"tp_size": 2}, WINDOWS, True),
        ({"tp_size": 2, "pp_size": 2}, {}, True),
        ({"pp_size": 2}, WINDOWS, False),
        ({"tp_size": 2, "attn_dp_size": 2}, {}, False),
    ],
    ids=str,
)
def test_ranks_capture_and_replay_together(layout, windows, attend_alike, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen2", **windows)
    digest, options = with_adapter(model, tmp_path, ["q_proj", "down_proj", "lm_head"])
    adapted = {"identity": Identity(adapter=digest)}  # Its graphs are captured in service.
    requests, expected = run_recurring_steps(start_engine(model, **options), 70, **adapted)
    simulate_graphs(monkeypatch)
    replayed = record_replays(monkeypatch)
    with start_ranks(layout, model, in_workers=simulate_graphs, **options) as engine:
        engine.runner.capture_graphs(GraphSizes(decode=[1, 8], prefill=[16, 48]))
        _, replies = run_recurring_steps(engine, 70, **adapted)
        assert_same(replies, expected)
        assert replayed == {"decode", "piecewise"} | ({"whole prefill"} if attend_alike else set())

        engine.runner.free_graphs()
        engine.runner.recapture_graphs()
        assert_same(generate(engine, requests, steps_between=1), expected)
