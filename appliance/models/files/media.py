"""Finds the processor and the vision tower of a multimodal model."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from appliance.config.files import read_json
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.config.weight_files import list_shards
from appliance.models.files.hub import ModelFiles, open_model


def open_tower(files: ModelFiles, values: dict[str, Any], settings: Settings) -> ModelFiles | None:
    """The files of a separate vision tower: in a subfolder of the model, or a model of its own."""
    if not values.get("mm_vision_tower"):
        return None
    name = str(values["mm_vision_tower"])
    tower = files.subfolder(name)
    tower.fetch("config.json")
    if tower.folder.is_dir():
        return tower
    return open_model(name, None, settings.download_dir)


def read_vision_config(tower: ModelFiles) -> dict[str, Any]:
    """The `vision_config` that the original LLaVA's config.json leaves to its tower's."""
    config = read_json(tower.folder / "config.json", "the vision tower's")
    model_type = str(config.get("model_type")).removesuffix("_vision_model") + "_vision_model"
    vision_config: dict[str, Any] = config.get("vision_config", config)
    return vision_config | {"model_type": model_type}


def fetch_processor(spec: MediaSpec, files: ModelFiles) -> MediaSpec:
    """Fetches the processor's configs, and returns the spec with their folder."""
    files.fetch("processor_config.json")  # First, since its values win.
    files.fetch("preprocessor_config.json")
    return replace(spec, folder=str(files.folder))


def fetch_tower_weights(spec: MediaSpec, folder: Path, tower: ModelFiles) -> MediaSpec:
    """Fetches the tower's weights, unless they are among the model's own in `folder`."""
    if any(_holds_tower(shard) for shard in list_shards(folder)):
        return spec
    tower.fetch_weights(allows_pickle=True)
    return replace(spec, has_own_weights=False)


def _holds_tower(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
    except (SafetensorError, OSError):  # The loader will report the error.
        return False
    return any("vision_tower." in name for name in names)
