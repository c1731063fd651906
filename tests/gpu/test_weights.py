"""What only a GPU shows of weight updates: graphs, CUDA handles and released memory."""

import base64
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

from appliance.config.engine import UpdateConfig
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import BeginUpdate, EndUpdate
from tests.support.engine import start_engine
from tests.support.gpu import SHAPE
from tests.support.models import save_model
from tests.support.server import ADMIN_KEY, Server, bearer
from tests.support.updater import Updater, state_of
from tests.support.weights import UP, perturbed, probe, tensors_of


def test_graphs_outlast_an_update_by_handles_and_a_release(tmp_path):
    base = save_model(tmp_path / "base", **SHAPE)
    new = perturbed(base, tmp_path / "new", 0)
    flags = "--allow-pickled-tensors", "--max-running-requests", 16, "--mem-fraction-static", 0.4
    with Server(new, tmp_path / "cold", *flags, device="cuda") as server:
        _, tokens, logprobs = probe(server)
    tensors = [(name, tensor.cuda()) for name, tensor in tensors_of(new).items()]
    torch.cuda.synchronize()
    before, _ = torch.cuda.mem_get_info()
    with Server(base, tmp_path / "warm", *flags, device="cuda") as server:

        def post(path, **body):
            response = server.http.post(path, json=body, headers=bearer(ADMIN_KEY))
            assert response.status_code == 200, response.text

        assert probe(server)[2] != logprobs
        handles = base64.b64encode(ForkingPickler.dumps(tensors)).decode()
        post("/update_weights_from_tensor", serialized_named_tensors=[handles], weight_version="1")
        assert probe(server) == ("1", tokens, pytest.approx(logprobs, abs=1e-6))
        taken = before - torch.cuda.mem_get_info()[0]
        post("/release_memory_occupation")
        assert before - torch.cuda.mem_get_info()[0] < 0.1 * taken
        post("/resume_memory_occupation")
        for _ in range(2):  # Without its graphs, and then with them.
            post("/flush_cache")
            assert probe(server) == ("1", tokens, pytest.approx(logprobs, abs=0.05))


def test_graphs_outlast_an_update_that_is_quantized_to_fp8(tmp_path):
    base = save_model(tmp_path / "base", **SHAPE)
    new = perturbed(base, tmp_path / "new", 0)
    options = {"device": "cuda", "slots": 4, "step_tokens": 64, "flags": {"quantization": "fp8"}}
    options["updates"] = UpdateConfig(folder=str(tmp_path / "versions"))
    expected = state_of(start_engine(new, **options))
    updater = Updater(start_engine(base, **options))
    first = state_of(updater.engine)
    assert first["checksum"] != expected["checksum"]

    tensors = tensors_of(new)
    with pytest.raises(RefusedError, match="NaN"):
        updater.send(tensors | {UP: tensors[UP].index_fill(1, torch.tensor([7]), torch.nan)}, new)
    updater.apply(BeginUpdate())
    updater.load(new)
    assert updater.engine.scheduler.kv.has_lent_pages
    updater.apply(EndUpdate())
    updater.assert_has(expected, tolerance=0.05)
    updater.activate(updater.registry.first)
    updater.assert_has(first, tolerance=0.05)
