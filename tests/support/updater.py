"""Updates the weights of an engine in the test's own process."""

from concurrent.futures import ThreadPoolExecutor, wait

import torch
from safetensors.torch import save_file

from appliance.engine.trainer_commands import update_target
from appliance.protocol import weights as actions
from appliance.protocol.commands import Command
from appliance.weight_sync.commands import WeightSync
from appliance.weight_sync.loop_calls import LoopCalls
from tests.support.engine import ask, generate
from tests.support.weights import PROMPT


def state_of(engine):
    """An engine's tensors from all ranks, their checksum, and a reply with its logprobs."""
    registry = engine.registry
    names = registry.weights.global_tensors
    (reply,) = generate(engine, [ask(PROMPT, 6)])
    return {
        "tensors": {name: registry.global_weights.read(name, {}) for name in names},
        "checksum": registry.fingerprint,
        "tokens": reply.tokens,
        "logprobs": reply.logprobs,
    }


class Updater:
    """Sends a trainer's commands to an engine, and stands in for its loop."""

    def __init__(self, engine):
        self.engine = engine
        self.registry = engine.registry
        self._loop = LoopCalls()
        self._sync = WeightSync(update_target(engine), self._loop, 60)

    def apply(self, action):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(self._sync.apply, action, Command(0, action))
            is_done = False
            while not is_done:
                is_done = bool(wait([result], 0.001).done)
                self._loop.run_due(lambda: None, lambda: None)
        return result.result()

    def load(self, folder, label=None):
        files = actions.Files(folder.name, [str(folder / "model.safetensors")])
        return self.apply(actions.UpdateWeights(files, label))

    def send(self, tensors, folder, label=None):
        """Updates as from a request's body, whose file does not stay."""
        save_file(tensors, folder / "payload")
        try:
            source = actions.Payload(str(folder / "payload"), pickled=False)
            return self.apply(actions.UpdateWeights(source, label))
        finally:
            (folder / "payload").unlink()

    def activate(self, version):
        return self.apply(actions.UpdateWeights(actions.Restore(version)))

    def assert_has(self, expected, tolerance=0):
        """Asserts that the engine is in a `state_of` another, and that staging left nothing."""
        assert not self.engine.scheduler.kv.has_lent_pages
        assert (self.engine.runner.kv_pool.abs() < 1e3).all()
        state = state_of(self.engine)
        torch.testing.assert_close(state["tensors"], expected["tensors"], rtol=0, atol=0)
        assert (state["checksum"], state["tokens"]) == (expected["checksum"], expected["tokens"])
        torch.testing.assert_close(state["logprobs"], expected["logprobs"], rtol=0, atol=tolerance)
