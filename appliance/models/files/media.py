"""Finds the processor and the vision tower of a model that takes media."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.config.weight_files import list_shards
from appliance.frontend.inputs.media.preparers import read_processor
from appliance.models.files.hub import ModelFiles, open_model


def open_tower(files: ModelFiles, values: dict[str, Any], settings: Settings) -> ModelFiles | None:
    """The files of a separate vision tower: in a folder of the model's, or a model of its own."""
    if not values.get("mm_vision_tower"):
        return None
    name = str(values["mm_vision_tower"])
    tower = files.subfolder(name)
    tower.fetch("config.json")
    if tower.folder.is_dir():
        return tower
    return open_model(name, None, settings.download_dir)


def read_media(
    spec: MediaSpec, files: ModelFiles, tower: ModelFiles | None, settings: Settings
) -> tuple[MediaSpec, dict[str, Any]]:
    """And what its config.json leaves to the tower's, as the original LLaVA's does."""
    more = {}
    if settings.skip_tokenizer_init:
        raise StartError("a model that takes media needs its tokenizer: drop --skip-tokenizer-init")
    if tower:
        config = read_json(tower.folder / "config.json", "the vision tower's")
        kind = str(config.get("model_type")).removesuffix("_vision_model") + "_vision_model"
        more["vision_config"] = config.get("vision_config", config) | {"model_type": kind}
    processor_files = tower or files
    processor_files.fetch("processor_config.json")  # First, since its values win.
    processor_files.fetch("preprocessor_config.json")
    spec = replace(spec, folder=str(processor_files.folder))
    processor = read_processor(spec)
    if "image" not in spec.placeholders:
        return spec, more
    step = processor.rescale_factor if processor.do_rescale else 1.0
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0], [1])
    mean, deviation = (tuple(value / step for value in colours) for colours in given)
    return replace(spec, mean=mean, deviation=deviation), more


def find_tower(spec: MediaSpec, folder: Path, tower: ModelFiles) -> MediaSpec:
    """Fetches the tower's weights, unless they are among the model's own in `folder`."""
    if any(map(_holds_tower, list_shards(folder))):
        return spec
    tower.fetch_weights(allows_pickle=True)
    return replace(spec, has_own_weights=False)


def _holds_tower(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            return any("vision_tower." in name for name in file.keys())  # noqa: SIM118 (not iterable)
    except (SafetensorError, OSError):  # Loading will name the fault.
        return False
