"""Asks which modules of a decoder on the Transformers backend our own can replace."""

import subprocess
import sys
from typing import Any

import msgspec

from appliance.config.errors import StartError
from appliance.config.model import BackendSpec


def survey_backend(config: Any) -> BackendSpec:
    """Builds the model with no data in a subprocess, since the supervisor never imports torch."""
    command = [sys.executable, "-P", "-m", "appliance.models.transformers_backend.survey"]
    given = config.to_json_string(use_diff=False)
    process = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if process.returncode:
        reason = (process.stderr.strip().splitlines() or ["it died"])[-1][:200]
        raise StartError(
            f"{config.architectures[0]} is not supported: it cannot be built ({reason})"
        )
    return msgspec.json.decode(process.stdout.splitlines()[-1], type=BackendSpec)
