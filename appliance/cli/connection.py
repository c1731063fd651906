"""How a command finds its server and its API key."""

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
    """An error that ends a command with one sentence, and no traceback."""


def base_url(url: str) -> str:
    """A server's URL as people type it, with a scheme and without a final `/` or `/v1`."""
    if "://" not in url:
        url = f"http://{url}"
    try:
        _ = urlsplit(url).port  # Parsing the port checks it.
    except ValueError as error:
        raise CommandError(f"{url!r} is not a URL: {error}") from None
    return url.rstrip("/").removesuffix("/v1")


def local_settings(data_dir: Path | None) -> Settings:
    """The settings that `serve` would read here, so that commands need no flags on its host."""
    flags = [f"--data-dir={data_dir}"] if data_dir else []
    settings, _ = read_settings(flags, os.environ)
    return settings


def data_port_headers(url: str, key: str | None, data_dir: Path | None) -> dict[str, str]:
    """The `Authorization` header for the data port: from `key`, the settings or the key file."""
    settings = local_settings(data_dir)
    if not key and settings.api_key:
        key = settings.api_key.get_secret_value()
    return auth_headers(url, key, DataFolder(settings.data_dir).api_key)


def auth_headers(url: str, key: str | None, file: Path, is_ours: bool = False) -> dict[str, str]:
    """The `Authorization` header with `key`, or else with the key in `file`.

    The key in this host's file goes to no other host. `is_ours` says that the URL came from this
    host's server.
    """
    if not key and (is_ours or is_loopback(url)) and file.exists():
        key = read_text(file, "the key").strip()
    if not key:
        return {}
    if not (key.isascii() and key.isprintable()):  # The HTTP client's own error would quote it.
        raise CommandError("the key has a line break or a character outside ASCII: copy it again")
    return {"Authorization": f"Bearer {key}".strip()}


def error_message(body: str) -> str:
    """The message of an error response, or the start of a body in another form."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200]


def is_loopback(url: str) -> bool:
    """Whether a URL names this host."""
    host = urlsplit(base_url(url)).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
