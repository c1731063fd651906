"""The keys that a server starts with: given by flags, or generated on its first start."""

import logging
import os
import sys
from pathlib import Path

from pydantic import SecretStr

from appliance.access.keys import Scope, digest, new_secret
from appliance.config.admin import ADMIN_KEY_NAME, API_KEY_NAME, LocalKey
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.private_files import write_private
from appliance.config.settings import Settings
from appliance.telemetry.logs import tell_operator

log = logging.getLogger(__name__)


def local_keys(settings: Settings) -> list[LocalKey]:
    """The server's own keys. One that is neither given nor in the data folder is generated."""
    data = settings.folders
    keys = [
        _local_key(settings, ADMIN_KEY_NAME, Scope.ADMIN, settings.admin_api_key, data.admin_key)
    ]
    if settings.no_auth:
        log.warning("--no-auth: anyone who can reach the data port can use and control it")
    elif settings.open_inference:
        log.warning("Anyone who can reach the data port can use the model: inference needs no key")
    if settings.api_key or settings.inference_needs_key:
        keys.append(
            _local_key(settings, API_KEY_NAME, Scope.INFERENCE, settings.api_key, data.api_key)
        )
    if settings.metrics_api_key:
        hashed = digest(settings.metrics_api_key.get_secret_value())
        keys.append(LocalKey("metrics-api-key", Scope.METRICS, digest=hashed))
    return keys


def _local_key(
    settings: Settings, name: str, scope: Scope, given: SecretStr | None, path: Path
) -> LocalKey:
    if given:
        return LocalKey(name, scope, digest=digest(given.get_secret_value()))
    if not path.exists():
        _generate_key(settings, scope, path)
    if not read_text(path, "the key").strip():
        raise StartError(f"{path} is empty: delete it to have a new key made")
    return LocalKey(name, scope, file=str(path))


def _generate_key(settings: Settings, scope: Scope, path: Path) -> None:
    secret = new_secret()
    if not write_private(path, secret, replace=False):
        return  # Another server with this data folder was first.
    if _may_show_secrets(settings):
        message = f"Made the {scope} key, shown once and kept in {path}:\n  {secret}"
    else:
        message = f"Made the {scope} key, which is kept in {path}"
    tell_operator(message, settings.telemetry())


def _may_show_secrets(settings: Settings) -> bool:
    """Whether standard output is a person's terminal, and not a log.

    The terminal of `docker run -t` is copied to the container's log. It belongs to the session of
    process 1, which the terminal of a login or of `docker exec` does not.
    """
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    return is_terminal and settings.log_format == "text" and os.getsid(0) != 1
