"""A node that syncs its weights with the fleet's never replaces those a trainer has just sent."""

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


class IdleEngine:
    """An engine that takes no step, so that a request stays until it is aborted."""

    def __init__(self, model, folder, pool):
        self.engine = start_engine(model, updates=UpdateConfig(str(folder / "weights")))
        self.lock = WatchedLock()
        self._tuned = perturbed(model, folder / "tuned", 0) / "model.safetensors"
        self._pool = pool
        self._calls = LoopCalls()
        self._updater = WeightUpdater(update_target(self.engine), self._calls, {}, 30)
        self._updater.lock = self.lock

    def train(self):
        return self._send(UpdateWeights(Files("tuned", [str(self._tuned)]), "trained", "wait"))

    def sync(self, seen):
        """Restores the first weights as admin's sync would, having seen that version active."""
        first = self.engine.registry.first
        return self._send(UpdateWeights(Restore(first, replaces=seen.id), first.label, "wait"))

    def run_until(self, condition):
        def has_run():
            self._calls.run_due(self.engine.loop.drain, lambda: None)
            return condition()

        wait_for(has_run)

    def _send(self, action):
        return self._pool.submit(self._updater.update, action, Command(0, action))


@pytest.fixture
def node(tiny, tmp_path):
    with ThreadPoolExecutor() as pool:
        yield IdleEngine(tiny, tmp_path, pool)


def test_a_sync_yields_to_an_update_that_waits_for_requests(node, monkeypatch):
    scheduler = node.engine.scheduler
    holds = []
    monkeypatch.setattr(scheduler.gate, "hold", holds.append)
    scheduler.add(Request(0, [5, 6, 7], Sampling(4)))
    trained = node.train()
    node.run_until(lambda: holds)
    synced = node.sync(seen=node.engine.registry.first)
    node.run_until(lambda: node.lock.was_awaited)
    scheduler.abort([0])
    node.run_until(lambda: trained.done() and synced.done())
    assert node.engine.registry.active == trained.result()
    with pytest.raises(RefusedError, match="a trainer"):
        synced.result()


def test_a_sync_yields_to_an_update_that_was_committed_since_it_looked(node):
    trained = node.train()
    node.run_until(trained.done)
    late = node.sync(seen=node.engine.registry.first)
    node.run_until(late.done)
    assert node.engine.registry.active == trained.result()
    with pytest.raises(RefusedError, match="a trainer"):
        late.result()
    informed = node.sync(seen=trained.result())
    node.run_until(informed.done)
    assert informed.result() == node.engine.registry.first
