"""Where added models are downloaded: beside Hugging Face's cache, but apart from all others'."""

import hashlib
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from appliance.config.deployments import Deployment
from appliance.config.settings import Settings


class Downloads:
    """This appliance's folder of downloads, from which it alone deletes.

    Several appliances may share the disk, so an id in the data folder names it.
    """

    def __init__(self, settings: Settings) -> None:
        self.cache = settings.download_dir  # Models that are whole in here are used in place.
        self._id_file = settings.folders.downloads_id

    def folder_of(self, deployment: Deployment) -> Path:
        """Models with the same source share one."""
        if not self._id_file.exists():
            self._id_file.write_text(secrets.token_hex(8))
        return self._root() / _name_of(deployment)

    def keep_only(self, deployments: Iterable[Deployment]) -> None:
        kept = {*map(_name_of, deployments)}
        for folder in self._root().glob("hub-*") if self._id_file.exists() else ():
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)

    def _root(self) -> Path:
        from huggingface_hub.constants import HF_HOME  # It is slow to import.

        return Path(self.cache or HF_HOME, "appliance", self._id_file.read_text().strip())


def _name_of(deployment: Deployment) -> str:
    source = f"{deployment.source}@{deployment.revision}"
    return f"hub-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
