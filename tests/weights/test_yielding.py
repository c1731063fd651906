"""A fleet's follower never replaces the weights that a trainer has just sent."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.config.engine import UpdateConfig
from appliance.engine.trainer_commands import update_target
from appliance.protocol.commands import Command, RefusedError
from appliance.protocol.request import Request, Sampling
from appliance.protocol.weights import Files, Restore, UpdateWeights
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.updater import WeightUpdater
from tests.support.engine import start_engine
from tests.support.server import wait_for
from tests.support.weights import perturbed


class WatchedLock:
    """A lock that shows whether a thread has had to wait for it."""

    def __init__(self):
        self.was_awaited = False
        self._lock = threading.RLock()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self.was_awaited = True
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


class Updater:
    """An engine that takes no step, so that a request stays until it is aborted."""

    def __init__(self, model, folder, pool):
        self.engine = start_engine(model, updates=UpdateConfig(str(folder / "weights")))
        self.lock = WatchedLock()
        self._tuned = perturbed(model, folder / "tuned", 0) / "model.safetensors"
        self._pool = pool
        self._calls = LoopCalls()
        self._updates = WeightUpdater(update_target(self.engine), self._calls, {}, 30)
        self._updates.lock = self.lock

    def train(self):
        return self._send(UpdateWeights(Files("tuned", [str(self._tuned)]), "trained", "wait"))

    def follow(self, seen):
        first = self.engine.registry.first
        return self._send(UpdateWeights(Restore(first, replaces=seen.id), first.label, "wait"))

    def run_until(self, condition):
        def has_run():
            self._calls.run_due(self.engine.loop.drain, lambda: None)
            return condition()

        wait_for(has_run)

    def _send(self, order):
        return self._pool.submit(self._updates.update, order, Command(0, order))


@pytest.fixture
def updater(tiny, tmp_path):
    with ThreadPoolExecutor() as pool:
        yield Updater(tiny, tmp_path, pool)


def test_it_yields_to_an_update_that_waits_for_requests(updater, monkeypatch):
    scheduler, holds = updater.engine.scheduler, []
    monkeypatch.setattr(scheduler.gate, "hold", holds.append)
    scheduler.add(Request(0, [5, 6, 7], Sampling(4)))
    trained = updater.train()
    updater.run_until(lambda: holds)
    followed = updater.follow(seen=updater.engine.registry.first)
    updater.run_until(lambda: updater.lock.was_awaited)
    scheduler.abort([0])
    updater.run_until(lambda: trained.done() and followed.done())
    assert updater.engine.registry.active == trained.result()
    with pytest.raises(RefusedError, match="a trainer"):
        followed.result()


def test_it_yields_to_an_update_that_was_committed_since_it_looked(updater):
    trained = updater.train()
    updater.run_until(trained.done)
    late = updater.follow(seen=updater.engine.registry.first)
    updater.run_until(late.done)
    assert updater.engine.registry.active == trained.result()
    with pytest.raises(RefusedError, match="a trainer"):
        late.result()
    informed = updater.follow(seen=trained.result())
    updater.run_until(informed.done)
    assert informed.result() == updater.engine.registry.first
