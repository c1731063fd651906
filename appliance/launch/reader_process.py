"""The process that reads an added model: it checks it, estimates its memory, and fetches it."""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

from appliance.config import process_configs
from appliance.config.deployments import Deployment
from appliance.config.errors import DiskFullError, StartError
from appliance.config.parallel_checks import check_model
from appliance.config.ranks import local_ranks
from appliance.config.settings import Settings
from appliance.config.weight_files import is_inside
from appliance.engine.device import wants_gpu
from appliance.engine.memory_needs import estimate_needs
from appliance.frontend.startup.model import describe_model
from appliance.launch.channel import Checked, Downloaded, Fetch, Read, StartReader
from appliance.launch.child import Parent
from appliance.models.files.draft import read_draft_model
from appliance.models.files.hub import Snapshot, is_cached, open_model
from appliance.models.files.model_info import read_values
from appliance.telemetry.gpu import GpuReader
from appliance.telemetry.logs import configure_logs

_PROGRESS_SECONDS = 0.25
_SPARE_DISK_BYTES = 1 << 30  # The database and the journal may be on the same disk.


def run(parent: Parent) -> None:
    """Fetches no weight until the supervisor, which knows the devices, says so."""
    start = parent.messages.get()
    assert isinstance(start, StartReader)
    configure_logs(start.name, start.telemetry)
    deployment = start.deployment
    source = deployment.source
    revision = deployment.commit or deployment.revision
    folder = Path(start.download_folder)
    # A copy that is in Hugging Face's cache already is used there, and is never deleted.
    cache = Path(start.cache) if start.cache else None
    has_copy = not deployment.is_from_hub or (
        not folder.exists() and is_cached(source, revision, cache)
    )
    settings = Settings(
        **start.settings, revision=revision, download_dir=cache if has_copy else folder
    )
    if deployment.is_confined:
        _confine(deployment, settings)
    checkpoint, model, text = describe_model(source, settings)
    ranks = local_ranks(settings)
    check_model(model.spec, ranks[0].parallel, settings)
    draft = read_draft_model(model, settings)
    config = process_configs.engine_config(settings, model, draft=draft)
    config = process_configs.rank_config(config, settings, start.paths, ranks[0], len(ranks))
    device = torch.device("cuda" if wants_gpu(settings.device) else "cpu")
    has_weights = settings.load_format != "dummy"
    download_bytes = checkpoint.files.missing_weight_bytes() if has_weights else 0
    _check_disk(checkpoint.files.folder, download_bytes)
    parent.send(
        Checked(
            kind=model.kind,
            commit=checkpoint.files.commit if isinstance(checkpoint.files, Snapshot) else None,
            needs=estimate_needs(config, device),
            free_gpu_bytes=_free_gpu_bytes() if device.type == "cuda" else {},
            download_bytes=download_bytes,
        )
    )
    assert isinstance(parent.messages.get(), Fetch)
    if download_bytes:
        threading.Thread(target=_report_progress, args=[parent, folder], daemon=True).start()
    try:
        parent.send(Read(checkpoint.fetch_weights(model) if has_weights else model, text, draft))
    except StartError:
        _check_disk(checkpoint.files.folder, min(download_bytes, 1))  # Others may have filled it.
        raise
    parent.messages.get()  # The supervisor ends this process.


def _confine(deployment: Deployment, settings: Settings) -> None:
    """Refuses a model whose files lead out of the import roots, by a link or by its config."""
    files = open_model(deployment.source, settings.revision, settings.download_dir)
    if not deployment.is_from_hub:
        roots = [root.resolve() for root in settings.import_roots]
        for path in _paths_under(files.folder):
            if not any(path.resolve().is_relative_to(root) for root in roots):
                raise StartError(f"{path} leads outside the import roots: see --import-root")
    tower = read_values(files.folder, {}).get("mm_vision_tower")
    if tower and (not is_inside(tower) or Path(tower).expanduser().exists()):
        raise StartError("its mm_vision_tower must be a Hub id, or a folder inside the model's")


def _paths_under(folder: Path) -> list[Path]:
    """The folder and all in it, through links to folders too, each folder once."""
    paths, seen = [folder], {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        paths += [Path(parent, name) for name in (*folders, *names)]
        folders[:] = [name for name in folders if Path(parent, name).resolve() not in seen]
        seen.update(Path(parent, name).resolve() for name in folders)
    return paths


def _check_disk(folder: Path, num_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if num_bytes and num_bytes + _SPARE_DISK_BYTES > free:
        raise DiskFullError(
            f"its weights are {num_bytes / 1e9:.1f} GB, but the disk for downloads has "
            f"{free / 1e9:.1f} GB free, and must keep 1 GB: free some space"
        )


def _free_gpu_bytes() -> dict[int, int]:
    """Asks the driver, since a CUDA context would itself take memory that may not be free."""
    free = {}
    for gpu in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(gpu)
        readings = {each.name: each.value for each in GpuReader().read(f"GPU-{properties.uuid}")}
        free[gpu] = properties.total_memory - int(readings.get("memory_used_bytes", 0))
    return free


def _report_progress(parent: Parent, folder: Path) -> None:
    def stored_bytes() -> int:
        files = (path for path in folder.rglob("*") if not path.is_symlink())
        return sum(512 * path.stat().st_blocks for path in files)

    at_start = stored_bytes()
    while True:
        time.sleep(_PROGRESS_SECONDS)
        with suppress(FileNotFoundError):  # A file that is complete gets another name.
            parent.send(Downloaded(stored_bytes() - at_start))
