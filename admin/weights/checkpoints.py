"""Finds the files of the checkpoint that a request names."""

from pathlib import Path

from admin.import_roots import HubId, ImportRoots, hub_errors
from admin.weights.config_check import ConfigCheck
from appliance.config.admin import ImportConfig
from appliance.config.errors import StartError
from appliance.config.weight_files import USUAL_ENTRIES, entry_names, shard_names
from appliance.web.errors import invalid

_FIELD = "model_path"
_UNREADABLE = OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError


def find_checkpoint(source: str, config: ImportConfig, check: ConfigCheck) -> list[str]:
    """The paths of a checkpoint's weight files, after a check of its config.

    A Hub id is downloaded. The model that the appliance started with needs no import root.
    """
    roots = ImportRoots(config.roots)
    is_startup_model = source in (config.model_path, config.model.folder)
    location = Path(config.model.folder) if is_startup_model else roots.find(_FIELD, source)
    if is_startup_model or isinstance(location, HubId):
        roots = ImportRoots(["/"])  # The Hub's cache is made of links.
    folder = _download(location) if isinstance(location, HubId) else location
    try:
        if folder.is_file():
            return [str(folder)]
        if (folder / "config.json").exists():
            path = roots.confine(_FIELD, folder / "config.json")
            if difference := check.find_difference(path):
                raise invalid(_FIELD, difference)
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


def _download(hub_id: HubId) -> Path:
    from appliance.models.files.hub import open_snapshot

    probes = [hub_id.folder + name for name in ("config.json", *USUAL_ENTRIES)]
    with hub_errors(_FIELD, hub_id):
        snapshot = open_snapshot(hub_id.repository, hub_id.revision, probes, needs_newest=True)
        files = snapshot.subfolder(hub_id.folder)
        files.fetch_weights()
    return files.folder
