"""The keys that a start brings, and the message that says it is ready."""

import json
import logging
import os
import shlex
import sys
from pathlib import Path

from pydantic import SecretStr

from appliance.access.keys import Scope, digest, new_secret
from appliance.config.admin import ADMIN_KEY_NAME, API_KEY_NAME, LocalKey
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.frontend import TextConfig
from appliance.config.model import Pooling
from appliance.config.paths import DataFolder
from appliance.config.private_files import write_private
from appliance.config.settings import Settings
from appliance.telemetry.logs import tell_operator

log = logging.getLogger(__name__)


def local_keys(settings: Settings) -> list[LocalKey]:
    data = DataFolder(settings.data_dir)
    keys = [
        _local_key(settings, ADMIN_KEY_NAME, Scope.ADMIN, settings.admin_api_key, data.admin_key)
    ]
    if settings.no_auth:
        log.warning("--no-auth: anyone who can reach the data port can use and control it")
    elif settings.open_inference:
        log.warning("Anyone who can reach the data port can use the model: inference needs no key")
    if settings.api_key or _needs_key(settings):
        keys.append(
            _local_key(settings, API_KEY_NAME, Scope.INFERENCE, settings.api_key, data.api_key)
        )
    if settings.metrics_api_key:
        hashed = digest(settings.metrics_api_key.get_secret_value())
        keys.append(LocalKey("metrics-api-key", Scope.METRICS, digest=hashed))
    return keys


def _needs_key(settings: Settings) -> bool:
    return not (settings.no_auth or settings.open_inference)


def _local_key(
    settings: Settings, name: str, scope: Scope, given: SecretStr | None, path: Path
) -> LocalKey:
    if given:
        return LocalKey(name, scope, digest=digest(given.get_secret_value()))
    if not path.exists() and write_private(path, secret := new_secret(), replace=False):
        if _may_show_secrets(settings):
            made = f"Made the {scope} key, shown once and kept in {path}:\n  {secret}"
        else:
            made = f"Made the {scope} key, which is kept in {path}"
        tell_operator(made, settings.telemetry())
    if not read_text(path, "the key").strip():
        raise StartError(f"{path} is empty: delete it to have a new key made")
    return LocalKey(name, scope, file=str(path))


def _may_show_secrets(settings: Settings) -> bool:
    """Whether standard output is a person's terminal, and not a log.

    The terminal of `docker run -t` is copied to the container's log. It belongs to the session of
    process 1, which the terminal of a login or of `docker exec` does not.
    """
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    return is_terminal and settings.log_format == "text" and os.getsid(0) != 1


def first_call(text: TextConfig | None, pooling: Pooling | None) -> tuple[str, object]:
    """A route that this model serves, and a body for it."""
    if pooling:
        route = "/v1/classify" if pooling.labels else "/v1/embeddings"
        return route, {"input": "Hello!" if text else [1, 2, 3]}
    if not text:
        return "/generate", {"input_ids": [1, 2, 3]}
    if not text.chat_template:
        return "/v1/completions", {"prompt": "Once upon a time"}
    return "/v1/chat/completions", {
        "messages": [{"role": "user", "content": "Hello!"}],
        "max_tokens": 64,
    }


def example(settings: Settings, url: str, text: TextConfig | None, pooling: Pooling | None) -> str:
    """A `curl` line that works, and names its key without showing it."""
    route, body = first_call(text, pooling)
    key_file = shlex.quote(str(DataFolder(settings.data_dir).api_key))
    key = "$APPLIANCE_API_KEY" if settings.api_key else f"$(cat {key_file})"
    header = f' -H "Authorization: Bearer {key}"' if _needs_key(settings) else ""
    return f"curl {url}{route}{header} -H 'Content-Type: application/json' -d '{json.dumps(body)}'"
