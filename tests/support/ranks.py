"""An engine of several ranks: rank 0 in the test's process, and each other one in its own."""

import multiprocessing
import os
import pickle
import tempfile
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from appliance.config.parallel import ParallelConfig, RendezvousConfig
from appliance.engine.builder import build_engine, build_worker
from tests.support.engine import engine_config


def run_worker(config):
    torch.set_num_threads(1)
    build_worker(config, lambda rank: os._exit(0)).run()


@contextmanager
def start_ranks(sizes, *args, **options):
    """`sizes` are fields of a `ParallelConfig`. On a GPU, all ranks share the one card."""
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
                target=run_worker, args=[replace(config, parallel=parallel.with_rank(rank))]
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
