"""The LM head, sharded by vocabulary, against one process."""

import pytest
import torch

from appliance.config.engine import UpdateConfig
from appliance.config.parallel import ParallelConfig
from appliance.models.builder import count_weight_bytes
from tests.support.engine import engine_config, start_engine
from tests.support.models import ROWS, SHAPE, Reference, save_model
from tests.support.ranks import compare_with_one_rank, mixed_requests, start_ranks, with_adapter
from tests.support.server import Server
from tests.support.trainer import Trainer
from tests.support.updater import Updater, state_of
from tests.support.weights import assert_serves, perturbed, tensors_of

long = pytest.mark.long
ODD = {"vocab_size": 361}  # No number of ranks here divides it.
HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize("is_tied", [False, True])
def test_each_rank_of_the_first_stage_holds_its_share(is_tied, tmp_path):
    save_model(tmp_path, tie_word_embeddings=is_tied)

    def rows_on(rank):
        parallel = ParallelConfig(rank=rank, tp_size=2, pp_size=2)
        num_bytes = count_weight_bytes(engine_config(tmp_path, parallel=parallel), torch.float32)
        return num_bytes / (4 * SHAPE["hidden_size"])

    one_layer = rows_on(3) - 1  # The last stage also has the final norm.
    on_rank_0 = ROWS if is_tied else ROWS + ROWS / 2
    assert [rows_on(rank) - one_layer for rank in range(3)] == [on_rank_0, ROWS / 2, 1]


@long
@pytest.mark.parametrize(
    ("is_tied", "layout"),
    [
        (False, {"tp_size": 4}),
        (True, {"tp_size": 2, "pp_size": 2}),
        (True, {"tp_size": 2, "attn_dp_size": 2}),
    ],
    ids=str,
)
def test_an_odd_vocabulary_with_an_adapter_on_the_head(is_tied, layout, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=is_tied, **ODD)
    digest, options = with_adapter(base, tmp_path, ["embed_tokens", "lm_head"])
    requests = mixed_requests(digest)
    requests[0]["identity"] = requests[2]["identity"]  # It has prompt logprobs.
    compare_with_one_rank(layout, base, requests, **options)


@long
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_update_reaches_each_shard(is_tied, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=is_tied, **ODD)
    new = perturbed(base, tmp_path / "new", 0)
    tensors = tensors_of(new)
    if is_tied:  # Trainers may send it under either name.
        tensors[HEAD] = tensors.pop(EMBEDDINGS)
    updates = UpdateConfig(folder=str(tmp_path / "data"))
    with start_ranks({"tp_size": 2, "pp_size": 2}, base, updates=updates) as engine:
        updater = Updater(engine)
        updater.assert_has(state_of(start_engine(base)), tolerance=1e-3)
        updater.send(tensors, tmp_path)
        updater.assert_has(state_of(start_engine(new)), tolerance=1e-3)


@long
def test_a_tied_head_takes_a_broadcast_under_its_own_name_and_outlasts_a_sleep(tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=True, **ODD)
    tuned = perturbed(base, tmp_path / "tuned", 0)
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Trainer(tuned) as trainer,
        Server(base, tmp_path, "--tp", 2, "--no-auth", key=None, env=loopback) as server,
    ):
        trainer.join(server.http, "trainer", world_size=3)
        names = [name for name in trainer.call("describe") if name != EMBEDDINGS]
        assert HEAD in names
        assert trainer.push(server.http, "trainer", names, weight_version="sent").is_success
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation")
        assert_serves(server, "sent", Reference(tuned).logprobs)
