"""Versions that 0.1.0 stored for the families whose tables have changed since."""

import pytest
import torch
from safetensors.torch import save_file

from appliance.config.engine import UpdateConfig
from tests.support.engine import start_engine
from tests.support.families import save_family
from tests.support.updater import Updater
from tests.support.vision import media_model

NORM = "model.norm.weight"
# Each is how to save it, and the flags that give it 0.1.0's table.
MODELS = {
    "gemma3": (media_model, {"language_model_only": True}),
    "minimax m2": (save_family, {"model_impl": "transformers"}),
}


def start(folder, flags=()):
    updates = UpdateConfig(folder=str(folder / "weights"), snapshots=2)
    return Updater(start_engine(folder / "model", flags=flags, updates=updates))


@pytest.mark.parametrize("name", MODELS)
def test_a_version_comes_back_and_can_be_rolled_back(name, tmp_path):
    save, old_flags = MODELS[name]
    save(tmp_path / "model", name)
    old = start(tmp_path, old_flags)
    tensors = old.registry.weights.tensors
    first_norm = tensors[NORM].clone()
    version = old.send({name: tensor + 0.5 for name, tensor in tensors.items()}, tmp_path)
    (tmp_path / "model/model.safetensors").touch()  # So that its checksum is taken again.

    new = start(tmp_path)
    assert new.registry.weights.tensors.keys() != tensors.keys()
    assert (new.registry.active, new.registry.warning) == (version, None)
    assert new.registry.first.id == old.registry.first.id
    for each, norm in (old.registry.first, first_norm), (version, first_norm + 0.5):
        new.activate(each)
        assert torch.equal(new.registry.weights.tensors[NORM], norm)


@pytest.mark.parametrize("is_text_first", [False, True])
def test_a_version_that_language_model_only_leaves_behind_is_reported(is_text_first, tmp_path):
    media_model(tmp_path / "model", "mistral3")
    before = start(tmp_path, {"language_model_only": is_text_first})
    before.send({NORM: torch.ones(64)}, tmp_path)
    after = start(tmp_path, {"language_model_only": not is_text_first})
    how = "with" if is_text_first else "without"
    assert f"was active {how} --language-model-only" in after.registry.warning


@pytest.mark.parametrize("has_changed_tower", [False, True])
def test_an_update_of_all_text_tensors_needs_older_files_only_for_a_changed_tower(
    has_changed_tower, tmp_path
):
    media_model(tmp_path / "model", "gemma3")
    updater = start(tmp_path)
    tensors = updater.registry.weights.tensors
    for step, with_tower in ("one", has_changed_tower), ("two", False):
        (tmp_path / step).mkdir()
        changed = {k: v + 0.1 for k, v in tensors.items() if with_tower or k.startswith("model.")}
        save_file(changed, tmp_path / step / "model.safetensors")
        version = updater.load(tmp_path / step)
    assert len(version.recipe) == 1 + has_changed_tower
    restarted = start(tmp_path).registry
    assert (restarted.active, restarted.warning) == (version, None)
