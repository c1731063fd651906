"""An engine of several ranks: rank 0 in the test's process, and each other one in its own."""

import multiprocessing
import os
import pickle
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from appliance.config.engine import AdapterConfig
from appliance.config.parallel import ParallelConfig, RendezvousConfig
from appliance.engine.builder import build_engine, build_worker
from appliance.protocol.request import Identity
from tests.support.adapters import save_adapter, store_adapter
from tests.support.engine import ask, engine_config, generate, random_prompt, start_engine


def run_worker(config, prepare):
    torch.set_num_threads(1)
    if prepare:
        prepare()
    build_worker(config, lambda rank: os._exit(0)).run()


@contextmanager
def start_ranks(sizes, *args, in_workers=None, **options):
    """`sizes` are fields of a `ParallelConfig`. On a GPU, all ranks share the one card.

    Each worker rank's process first calls `in_workers`.
    """
    parallel = ParallelConfig(**sizes)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # So that only the first waits for imports.
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = RendezvousConfig(
            address=f"{folder}/ranks",
            timeout_seconds=60,
            shares_gpu=True,
            num_local_ranks=parallel.world_size,
        )
        config = engine_config(*args, parallel=parallel, rendezvous=rendezvous, **options)
        # All ranks get a copy, as in a server: msgspec omits a float's default only by identity.
        config = pickle.loads(pickle.dumps(config))
        workers = [
            context.Process(
                target=run_worker,
                args=[replace(config, parallel=parallel.with_rank(rank)), in_workers],
            )
            for rank in range(1, parallel.world_size)
        ]
        num_threads = torch.get_num_threads()
        try:
            for process in workers:
                process.start()
            yield build_engine(config)
            assert all(process.is_alive() for process in workers)
        finally:
            torch.set_num_threads(num_threads)
            for process in workers:
                process.kill()
                process.join()


# So few pages and tokens that prompts are chunked, and requests are preempted.
TIGHT = {"step_tokens": 24, "max_total_tokens": 176, "depth": 2}


def mixed_requests(adapter=""):
    """Requests that use all kinds of sampling and output, some with a common prefix."""
    prefix = random_prompt(37, 0)
    adapted = {"identity": Identity(adapter=adapter)}
    return [
        ask(prefix, 25, prompt_from=0),
        ask([*prefix, 5], 22, n=3, temperature=1.0, seed=3),
        ask(random_prompt(6, 1) * 9, 20, repetition_penalty=1.2) | adapted,
        ask(random_prompt(1, 2), 30) | {"hidden_from": 0},
        ask(prefix[:21] + random_prompt(30, 3), 18, temperature=0.8, top_k=5, seed=4) | adapted,
    ]


def assert_same(replies, expected):
    for reply, single_rank in zip(replies, expected, strict=True):
        assert reply.tokens == single_rank.tokens
        assert reply.logprobs == pytest.approx(single_rank.logprobs, abs=1e-3)
        assert reply.routed_experts == single_rank.routed_experts
        states = (np.frombuffer(one.hidden, np.float32) for one in (reply, single_rank))
        np.testing.assert_allclose(*states, atol=1e-3)


def compare_with_one_rank(layout, folder, requests, *drafts, **options):
    """Asserts that ranks in this layout reply as one process does, and returns the replies."""
    expected = generate(start_engine(folder, **options), requests)
    with start_ranks(layout, folder, *drafts, **TIGHT | options) as engine:
        replies = generate(engine, requests, steps_between=2)
        assert_same(replies, expected)
    return replies


def with_adapter(base, folder, modules):
    digest = store_adapter(
        base, save_adapter(base, folder / "adapter", target_modules=modules), folder
    )
    return digest, {"adapters": AdapterConfig(str(folder), slots=1)}
