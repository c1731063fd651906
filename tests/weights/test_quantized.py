"""Updates to a model that is quantized as it loads, against an engine that starts on them."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from appliance.config.engine import UpdateConfig
from appliance.protocol import weights as actions
from appliance.protocol.commands import RefusedError
from tests.support.engine import start_engine
from tests.support.families import edit_tensors, save_family
from tests.support.models import save_model
from tests.support.quantized import FORMATS, save_quantized
from tests.support.ranks import start_ranks
from tests.support.server import Server, wait_for
from tests.support.trainer import Trainer
from tests.support.updater import Updater, state_of
from tests.support.weights import (
    FROM_DISK,
    FROM_TENSORS,
    NORM,
    UP,
    payload,
    perturbed,
    probe,
    tensors_of,
)

FP8 = {"quantization": "fp8"}
DOWN = "model.layers.1.mlp.down_proj.weight"


def start(model, folder, flags=FP8, **options):
    updates = UpdateConfig(folder=str(folder / "weights"), snapshots=2)
    return Updater(start_engine(model, flags=flags, updates=updates, **options))


def started(model, layout, **options):
    if layout:
        return start_ranks(layout, model, flags=FP8, **options)
    return nullcontext(start_engine(model, flags=FP8, **options))


def cold(model, layout=None):
    """The state of an engine that starts on these weights."""
    with started(model, layout) as engine:
        return state_of(engine)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A bf16 checkpoint with a tied head, and two others of the same model."""
    folder = tmp_path_factory.mktemp("small")
    base = save_model(folder / "base", "qwen2", dtype=torch.bfloat16, tie_word_embeddings=True)
    return base, perturbed(base, folder / "one", 0), perturbed(base, folder / "two", 1)


def test_whole_and_partial_updates_are_rolled_back_and_restored(small, tmp_path):
    base, one, two = small
    part = tensors_of(two, UP, DOWN, NORM)
    mixed = perturbed(base, tmp_path / "mixed", 0)
    edit_tensors(mixed, lambda tensors: tensors.update(part))
    updater = start(base, tmp_path)
    from_disk = updater.load(one)
    updater.assert_has(cold(one))
    sent = updater.send(part, tmp_path)
    updater.assert_has(cold(mixed))

    (tmp_path / "part").mkdir()
    save_file(tensors_of(one, UP, DOWN, NORM), tmp_path / "part/model.safetensors")
    over_snapshot = updater.load(tmp_path / "part")
    assert (len(over_snapshot.recipe), over_snapshot.checksum) == (2, from_disk.checksum)
    updater = start(base, tmp_path)
    assert (updater.registry.active, updater.registry.warning) == (over_snapshot, None)
    updater.assert_has(cold(one))

    for version, model in (sent, mixed), (updater.registry.first, base), (from_disk, one):
        updater.activate(version)
        updater.assert_has(cold(model))


def test_a_version_whose_files_have_changed_is_not_served(small, tmp_path):
    base, one, _ = small
    tuned = perturbed(one, tmp_path / "tuned", 2)
    version = start(base, tmp_path).load(tuned)
    edit_tensors(tuned, lambda tensors: tensors[UP].mul_(2))  # Only its scales change.
    updater = start(base, tmp_path)
    assert "its files have changed" in updater.registry.warning
    with pytest.raises(RefusedError, match="its files have changed"):
        updater.activate(version)
    updater.assert_has(cold(base))


def test_the_first_weights_come_back_though_their_files_have_unused_scales(small, tmp_path):
    base, one, _ = small
    first = perturbed(base, tmp_path / "first", 2)
    unused = {"model.layers.0.mlp.up_proj.input_scale": torch.ones(1)}
    edit_tensors(first, lambda tensors: tensors.update(unused))
    updater = start(first, tmp_path)
    updater.load(one)
    updater.activate(updater.registry.first)
    updater.assert_has(cold(first))


def test_dummy_weights_come_back(small, tmp_path):
    base, one, _ = small
    updater = start(base, tmp_path, dummy_weights=True)
    before = {name: tensor.clone() for name, tensor in updater.registry.weights.tensors.items()}
    updater.load(one)
    updater.activate(updater.registry.first)
    torch.testing.assert_close(updater.registry.weights.tensors, before, rtol=0, atol=0)


def test_a_bad_tensor_refuses_the_whole_update(small, tmp_path):
    base, one, _ = small
    updater = start(base, tmp_path)
    good = tensors_of(one)
    scales = DOWN.replace("weight", "scales")
    for cause, name, tensor in [
        ("NaN", DOWN, good[DOWN].index_fill(1, torch.tensor([5]), torch.nan)),
        ("infinite", DOWN, good[DOWN].index_fill(0, torch.tensor([5]), -torch.inf)),
        ("infinite", DOWN, good[DOWN].double() * 1e300),
        ("has shape", DOWN, good[DOWN].T.contiguous()),
        ("has shape", DOWN, good[DOWN].flatten()),
        ("send 16- or 32-bit", DOWN, good[DOWN].to(torch.float8_e4m3fn)),
        ("send 16- or 32-bit", DOWN, good[DOWN].to(torch.uint8)),
        ("the server computes", scales, torch.ones(64, 1)),
        ("no tensor named", f"{DOWN}_scale", torch.ones(64, 1)),
    ]:
        updater.apply(actions.BeginUpdate())
        updater.send(tensors_of(one, UP), tmp_path)
        with pytest.raises(RefusedError, match=cause) as refusal:
            updater.send(good | {name: tensor}, tmp_path)
        assert name in str(refusal.value)
        with pytest.raises(RefusedError, match="the whole update was dropped"):
            updater.apply(actions.EndUpdate())
    updater.assert_has(cold(base))


def test_a_read_gives_the_values_that_are_served_or_staged(small, tmp_path):
    base, one, _ = small
    updater = start(base, tmp_path)
    updater.apply(actions.BeginUpdate())
    for model in base, one:
        rows = torch.tensor(updater.apply(actions.ReadWeight(UP, 3)))
        exact = tensors_of(model)[UP][:3].float()
        torch.testing.assert_close(rows, exact, rtol=2**-4, atol=1e-5)
        assert not torch.equal(rows, exact)
        updater.load(one)
    assert updater.apply(actions.CheckWeights("checksum")) == cold(one)["checksum"]


def test_a_start_that_adds_or_removes_the_flag_reports_the_version_that_it_leaves(small, tmp_path):
    base, one, two = small
    plain = start(base, tmp_path, flags={}).send(tensors_of(one), tmp_path, "plain")
    updater = start(base, tmp_path)
    assert updater.registry.active.label == "default"
    assert "'plain' was active without --quantization" in updater.registry.warning
    for seed in range(3):  # More snapshots than are kept.
        fp8 = updater.send(tensors_of(perturbed(two, tmp_path / "new", seed)), tmp_path, "fp8")
    registry = start(base, tmp_path, flags={"quantization": "w8a16_fp8"}).registry
    assert (registry.active, registry.warning) == (fp8, None)

    updater = start(base, tmp_path, flags={})
    assert updater.registry.active == plain
    assert "'fp8' was active with --quantization" in updater.registry.warning
    updater.activate(updater.registry.first)
    assert start(base, tmp_path, flags={}).registry.warning is None
    registry = start(base, tmp_path).registry
    assert (registry.active, registry.warning) == (fp8, None)


def test_a_checkpoint_that_was_quantized_elsewhere_takes_no_update(small, tmp_path):
    packed, plain = save_quantized(small[0], tmp_path, FORMATS["fp8 by row"])
    updater = start(packed, tmp_path)
    for model in packed, plain:
        with pytest.raises(RefusedError, match="the checkpoint is quantized"):
            updater.load(model)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", None),
        ("granite moe", None),
        ("gpt-oss", None),
        ("deepseek v3", None),
        ("phi3", None),
        ("qwen3 moe, stacked", {"tp_size": 2}),
        pytest.param("mixtral", {"tp_size": 2, "ep_size": 2, "pp_size": 2}, marks=pytest.mark.long),
        pytest.param("deepseek v3", {"tp_size": 2, "attn_dp_size": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_each_layout_of_checkpoint_and_of_ranks(family, layout, tmp_path):
    base = tmp_path / "base"
    save_family(base, family, **({"num_local_experts": 6} if family == "mixtral" else {}))
    new = perturbed(base, tmp_path / "new", 0)
    updates = UpdateConfig(folder=str(tmp_path / "data"), snapshots=1)
    expected = cold(new, layout)
    with started(base, layout, updates=updates) as engine:
        first = state_of(engine)
        updater = Updater(engine)
        sent = updater.send(tensors_of(new), tmp_path)
        updater.assert_has(expected)
        updater.activate(updater.registry.first)
        updater.assert_has(first)
        updater.activate(sent)
    with started(base, layout, updates=updates) as engine:
        Updater(engine).assert_has(expected)


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "layout"), [("--tp 2", {"tp_size": 2}), ("--dp 2", None)])
def test_a_trainer_and_an_operator_update_a_server(tiny, tmp_path, ranks, layout):
    tuned = perturbed(tiny, tmp_path / "tuned", 0)
    states = {model: cold(model, layout) for model in (tiny, tuned)}
    flags = [*ranks.split(), "--quantization", "fp8", "--no-auth", "--weight-snapshots", 1]
    flags += ["--import-root", tmp_path, "--load-balance-method", "round_robin"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Trainer(tuned) as trainer,
        Server(tiny, tmp_path, *flags, key=None, env=loopback) as server,
    ):

        def assert_serves(label, model):
            state = states[model]
            expected = label, state["tokens"], pytest.approx(state["logprobs"], abs=1e-3)
            for _ in range(2):
                assert probe(server) == expected
            assert server.get(f"/weight-versions/{label}")["checksum"] == state["checksum"]

        server.post(FROM_DISK, model_path=str(tuned), weight_version="disk")
        assert_serves("disk", tuned)
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation", tags=["weights"])
        server.post(FROM_TENSORS, **payload(tensors_of(tiny), weight_version="body"))
        server.post("/resume_memory_occupation")
        assert_serves("body", tiny)

        trainer.join(server.http, "trainer", world_size=3)
        for fields in {"fault": "nan"}, {"dtypes": ["int32", "float32"]}:
            assert trainer.push(server.http, "trainer", [DOWN, UP], **fields).status_code == 400
        assert_serves("body", tiny)
        names = list(trainer.call("describe"))
        assert trainer.push(server.http, "trainer", names, weight_version="sent").is_success
        assert_serves("sent", tuned)

        server.kill("engine")
        wait_for(lambda: server.restarts("engine"), 300)
        request = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
        request["data_parallel_rank"] = 0
        wait_for(lambda: server.http.post("/generate", json=request).is_success, 300)
        assert_serves("sent", tuned)
        for label, model in ("default", tiny), ("disk", tuned):
            assert server.admin.post(f"/weight-versions/{label}/activate").json()["active"]
            assert_serves(label, model)
