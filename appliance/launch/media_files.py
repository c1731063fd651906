"""Finds the processor and the vision tower of a model that takes media."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.frontend.media.preparers import read_processor
from appliance.launch.hub import DESCRIPTION, fetch, fetch_weights

_TOWER = "mm_vision_tower"


def read_media(
    spec: MediaSpec, folder: Path, values: dict[str, Any], settings: Settings
) -> tuple[MediaSpec, dict[str, Any]]:
    """And what its config.json leaves to the tower's, as the original LLaVA's does."""
    more = {}
    if settings.skip_tokenizer_init:
        raise StartError("a model that takes media needs its tokenizer: drop --skip-tokenizer-init")
    if values.get(_TOWER):
        folder = fetch(_tower(folder, values), DESCRIPTION, None, settings.download_dir)
        tower = read_json(folder / "config.json", "the vision tower's")
        kind = str(tower.get("model_type")).removesuffix("_vision_model") + "_vision_model"
        more["vision_config"] = tower.get("vision_config", tower) | {"model_type": kind}
    spec = replace(spec, folder=str(folder))
    processor = read_processor(spec)
    if "image" not in spec.placeholders:
        return spec, more
    step = processor.rescale_factor if processor.do_rescale else 1.0
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0], [1])
    mean, deviation = (tuple(value / step for value in colours) for colours in given)
    return replace(spec, mean=mean, deviation=deviation), more


def find_tower(
    spec: MediaSpec, folder: Path, values: dict[str, Any], settings: Settings
) -> MediaSpec:
    """Once the model's own weights are here."""
    if not values.get(_TOWER) or any(map(_holds_tower, folder.glob("model*.safetensors"))):
        return spec
    fetch_weights(_tower(folder, values), Path(spec.folder).name, settings.download_dir)
    return replace(spec, has_own_weights=False)


def _tower(folder: Path, values: dict[str, Any]) -> str:
    name = str(values[_TOWER])
    return str(folder / name) if (folder / name).is_dir() else name


def _holds_tower(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            return any("vision_tower." in name for name in file.keys())  # noqa: SIM118 (not iterable)
    except (SafetensorError, OSError):  # Loading will name the fault.
        return False
