"""Finds the files of a checkpoint that a call names."""

import json
from collections.abc import Sequence
from pathlib import Path

from admin.locations import HubId, ImportRoots, hub_errors
from admin.weights.computation import Traits, traits_of_config
from appliance.config.admin import ImportConfig
from appliance.config.errors import StartError
from appliance.config.model import ModelInfo
from appliance.config.weight_files import USUAL_ENTRIES, entry_names, shard_names
from appliance.web.errors import invalid

_FIELD = "model_path"
_UNREADABLE = OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError


def accepted_traits(model: ModelInfo) -> list[Traits]:
    """A checkpoint may have been saved with the start's overrides, or without them."""
    served = traits_of_config(model.config, bool(model.spec.encoder))
    try:
        return [served, _read_traits(Path(model.folder, "config.json"), model)]
    except _UNREADABLE:
        return [served]


def find_checkpoint(source: str, config: ImportConfig, accepted: Sequence[Traits]) -> list[str]:
    """The model that the appliance started with needs no import root."""
    roots = ImportRoots(config.roots)
    is_first = source in (config.model_path, config.model.folder)
    place = Path(config.model.folder) if is_first else roots.find(_FIELD, source)
    if is_first or isinstance(place, HubId):
        roots = ImportRoots(["/"])  # The Hub's cache is made of links.
    folder = _download(place) if isinstance(place, HubId) else place
    try:
        if folder.is_file():
            return [str(folder)]
        if (folder / "config.json").exists():
            _check_config(roots.confine(_FIELD, folder / "config.json"), config.model, accepted)
        names = _weight_names(folder, roots)
    except StartError as error:
        raise invalid(_FIELD, f"its config or index cannot be read: {error}") from None
    except _UNREADABLE as error:
        raise invalid(_FIELD, f"its config or index cannot be read: {error!r:.200}") from None
    if not names:
        raise invalid(_FIELD, f"{source!r} has no safetensors files")
    return [str(roots.confine(_FIELD, folder / name)) for name in names]


def _weight_names(folder: Path, roots: ImportRoots) -> list[str]:
    """The files that the config or the index names, or else all safetensors files."""
    for entry in entry_names(folder):
        if not roots.confine(_FIELD, folder / entry).exists():
            continue
        names = shard_names(folder, entry)
        for name in names:
            if not roots.confine(_FIELD, folder / name).is_file():
                raise invalid(_FIELD, f"the checkpoint lacks {name[:200]!r}")
        return names
    return sorted(path.name for path in folder.glob("*.safetensors"))


def _download(place: HubId) -> Path:
    from appliance.launch.hub import open_snapshot

    probes = [place.folder + name for name in ("config.json", *USUAL_ENTRIES)]
    with hub_errors(_FIELD, place):
        snapshot = open_snapshot(place.repository, place.revision, probes, needs_newest=True)
        files = snapshot.subfolder(place.folder)
        files.fetch_weights()
    return files.folder


def _check_config(path: Path, model: ModelInfo, accepted: Sequence[Traits]) -> None:
    for name, value in _read_traits(path, model).items():
        if all(traits[name] != value for traits in accepted):
            values = f"{value!r:.240}, but the served model has {accepted[0][name]!r}"
            raise invalid(_FIELD, f"its {name} is {values}: only the weights can change")


def _read_traits(path: Path, model: ModelInfo) -> Traits:
    return traits_of_config(json.loads(path.read_bytes()), bool(model.spec.encoder))
