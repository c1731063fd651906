"""The check that a checkpoint's config describes the computation of the served model."""

import os
import subprocess
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.model import ModelInfo
from appliance.launch.python import python_command, python_environment

_TIMEOUT_SECONDS = 120
_MAX_CACHED = 16


class ConfigCheck:
    """A comparison of model specs, which takes a subprocess and a few seconds.

    A config that has passed before is not compared again, so a training run pays once.
    """

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._passed: deque[dict[str, Any]] = deque(maxlen=_MAX_CACHED)
        self._start_values = model.config
        with suppress(StartError):  # Read now, since a trainer may overwrite the folder.
            self._start_values = read_json(Path(model.folder, "config.json"), "the model's")

    def find_difference(self, path: Path) -> str | None:
        """Returns why the config.json at `path` is refused, or None if it is accepted."""
        values = read_json(path, "the checkpoint's")
        if values in (self._start_values, *self._passed):
            return None
        difference = self._compare(values)
        if difference is None:
            self._passed.append(values)
        return difference

    def _compare(self, values: dict[str, Any]) -> str | None:
        try:
            process = subprocess.run(
                python_command("appliance.models.files.compare_specs"),
                input=msgspec.msgpack.encode([self._model, self._start_values, values]),
                env=python_environment(os.environ),
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"its config was not read within {_TIMEOUT_SECONDS} s"
        if process.returncode:
            lines = process.stderr.decode(errors="replace").strip().splitlines() or [
                "its reader died"
            ]
            return f"its config cannot be read: {lines[-1][:200]}"
        difference: str | None = msgspec.json.decode(process.stdout)
        return difference
