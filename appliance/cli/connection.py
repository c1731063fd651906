"""How a command finds a server, and its key."""

import ipaddress
import json
import os
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from appliance.config.files import read_text
from appliance.config.paths import DataFolder
from appliance.config.settings import Settings
from appliance.config.sources import read_settings

DEFAULT_URL = "http://127.0.0.1:30000"
Url = Annotated[str, typer.Option(envvar="APPLIANCE_URL", help="The server's data port.")]
ApiKey = Annotated[
    str | None,
    typer.Option(help="Default: this host's, for a local server."),
]
DataDir = Annotated[Path | None, typer.Option(help="Where this host's keys are.")]


class CommandError(Exception):
    """Ends a command with one sentence."""


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def local_settings(data_dir: Path | None) -> Settings:
    """What `serve` would read here, so that commands need no flags on its host."""
    return read_settings([f"--data-dir={data_dir}"] if data_dir else [], os.environ)[0]


def data_port_headers(url: str, key: str | None, data_dir: Path | None) -> dict[str, str]:
    settings = local_settings(data_dir)
    key = key or (settings.api_key.get_secret_value() if settings.api_key else None)
    return auth_headers(url, key, DataFolder(settings.data_dir).api_key)


def auth_headers(url: str, key: str | None, file: Path, is_ours: bool = False) -> dict[str, str]:
    """The key in the host's own file goes to no other host."""
    if not key and (is_ours or _is_local(url)) and file.exists():
        key = read_text(file, "the key").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def error_message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200]


def _is_local(url: str) -> bool:
    host = urlsplit(base_url(url)).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
