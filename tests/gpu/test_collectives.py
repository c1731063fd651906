"""NCCL under CUDA graph capture, and graphs on worker ranks, as far as one GPU allows.

NCCL takes one rank on each GPU, and launches nothing to sum over one rank. So the group here
multiplies by a half as it sums, which takes a kernel, and shows in the result if that is lost.
"""

import time

import pytest
import torch
import torch.distributed as dist

from appliance.config.parallel import RendezvousConfig
from appliance.distributed.communicator import Communicator, _new_nccl_group
from appliance.distributed.rendezvous import Rendezvous
from appliance.engine import builder
from tests.support.engine import generate, start_engine
from tests.support.gpu import SHAPE, assert_as_near_as_bfloat16
from tests.support.graphs import record_replays, run_recurring_steps
from tests.support.models import save_model
from tests.support.ranks import start_ranks

# Steps of this size need no FlashInfer, which is slow to compile.
ON_GPU = {"device": "cuda", "slots": 16, "max_total_tokens": 4096, "step_tokens": 512}
ON_GPU["dtype"] = "float16"  # Torch's pre-multiplied sum has long had this, and not bfloat16.
PREFIX_LENGTH = 1300


@pytest.fixture(scope="module")
def halving():
    """A `Communicator` of one rank on NCCL, whose all-reduce halves its input."""
    config = RendezvousConfig(timeout_seconds=120)
    rendezvous = Rendezvous(config=config, sockets={}, store=dist.HashStore(), local_host="")
    communicator = Communicator(torch.device("cuda", 0))
    group = communicator._tp_group = _new_nccl_group(rendezvous, "alone", 0, 1)
    communicator._sum.reduceOp = dist._make_nccl_premul_sum(0.5)
    assert communicator.all_reduce(torch.ones(8, device="cuda")).tolist() == [0.5] * 8
    yield communicator
    torch.cuda.synchronize()
    group.abort()


def test_an_all_reduce_is_captured_while_another_is_in_flight(halving):
    x = torch.ones(4, 512, dtype=torch.float16, device="cuda")
    in_flight = halving.all_reduce(x + 1)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(priority=-1)
    torch.cuda._sleep(1 << 30)  # About half a second.
    halving.all_reduce(in_flight)
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        y = halving.all_reduce(x + 1)
        time.sleep(0.25)  # Meanwhile, torch's watchdog polls the one in flight.
        graph.capture_end()

    for value in 3, 7, 15:  # As in a step, other collectives come before and after each replay.
        halving.broadcast(x.fill_(value))
        graph.replay()
        (gathered,) = halving.gather(y)
        assert gathered.data_ptr() != y.data_ptr()
        assert gathered.unique().tolist() == [(value + 1) / 2]
    assert in_flight.unique().tolist() == [0.5]


def double_the_partial_sums(model):
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 2
        layer.mlp.down_proj.weight.data *= 2


def test_each_kind_of_graph_holds_the_layers_all_reduces(halving, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", **SHAPE)
    doubled = save_model(tmp_path / "doubled", adjust=double_the_partial_sums, **SHAPE)
    monkeypatch.setattr(builder, "Communicator", lambda *_: halving)
    replayed = record_replays(monkeypatch)
    engine = start_engine(doubled, **ON_GPU)
    requests, replies = run_recurring_steps(engine, PREFIX_LENGTH)
    assert replayed == {"decode", "piecewise", "whole prefill", "shared prefix"}
    assert_as_near_as_bfloat16(model, requests, replies)
    assert_as_near_as_bfloat16(model, requests[8:12], replies[8:12])  # The whole prefills.

    engine.runner.free_graphs()  # As in a sleep. Most are then captured when they are needed.
    engine.runner.recapture_graphs()
    assert_as_near_as_bfloat16(model, requests, generate(engine, requests, steps_between=1))


def test_a_later_pipeline_stage_replays_the_graphs_that_rank_0_names(tmp_path, monkeypatch):
    model = save_model(tmp_path, **SHAPE)
    replayed = record_replays(monkeypatch)
    with start_ranks({"pp_size": 2}, model, memory_fraction=0.1, **ON_GPU) as engine:
        requests, replies = run_recurring_steps(engine, PREFIX_LENGTH)
    assert replayed >= {"decode", "piecewise", "whole prefill"}
    assert_as_near_as_bfloat16(model, requests, replies)
    assert_as_near_as_bfloat16(model, requests[8:12], replies[8:12])
