"""Finds the processor and the vision tower of a multimodal model."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from appliance.config.files import read_json
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.config.weight_files import is_in_tower, list_shards
from appliance.models.files.hub import ModelFiles, open_model

log = logging.getLogger(__name__)
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
)  # The first one's values win.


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


def choose_media(
    spec: MediaSpec | None, files: ModelFiles, settings: Settings, *, pools: bool
) -> MediaSpec | None:
    """The spec with its processor's folder, or None if a multimodal model is served as text.

    `spec` is None if we lack the model's tower.
    """
    if settings.language_model_only:
        return None
    if not spec:
        reason = "its tower is not supported"
    elif settings.skip_tokenizer_init:
        reason = "media need the tokenizer, and --skip-tokenizer-init is given"
    elif pools:
        reason = "it embeds, and so takes no media"
    else:
        for name in _PROCESSOR_FILES:
            files.fetch(name)
        if any((files.folder / name).exists() for name in _PROCESSOR_FILES):
            return replace(spec, folder=str(files.folder))
        reason = f"{files.folder} has no preprocessor_config.json"
    log_text_only(reason)
    return None


def log_text_only(reason: str) -> None:
    log.warning("Serving only the text of this multimodal model: %s", reason)


def lacks_tower(folder: Path) -> bool:
    """Whether a checkpoint has been stripped of its tower, as some that were tuned on text are."""
    by_shard = [_tensor_names(shard) for shard in list_shards(folder)]
    return bool(by_shard) and all(names and not any(map(is_in_tower, names)) for names in by_shard)


def fetch_tower_weights(spec: MediaSpec, folder: Path, tower: ModelFiles) -> MediaSpec:
    """Fetches the tower's weights, unless they are among the model's own in `folder`."""
    if any(
        "vision_tower." in name for shard in list_shards(folder) for name in _tensor_names(shard)
    ):
        return spec
    tower.fetch_weights(allows_pickle=True)
    return replace(spec, has_own_weights=False)


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError):  # The loader will report the error.
        return []
