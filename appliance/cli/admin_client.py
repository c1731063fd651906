"""The client of the admin API, and the options that name its URL and key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.cli.connection import (
    auth_headers,
    base_url,
    local_settings,
)
from appliance.cli.http_client import HttpClient
from appliance.config.paths import DataFolder
from appliance.config.settings import Settings

AdminUrl = Annotated[
    str | None,
    typer.Option(
        "--url", "--admin-url", envvar="APPLIANCE_ADMIN_URL", help="Default: this host's."
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option("--admin-api-key", "--key", help="Default: this host's, if it is local."),
]
Model = Annotated[str | None, typer.Option(help="Default: the model of --model-path.")]


class AdminClient(HttpClient):
    """A client of the admin API. With no URL or key, it uses those of this host's server."""

    def __init__(self, url: str | None, key: str | None, data_dir: Path | None) -> None:
        settings = local_settings(data_dir)
        data = DataFolder(settings.data_dir)
        base = base_url(url or _local_admin_url(settings, data)).removesuffix("/admin")
        if not key and settings.admin_api_key:
            key = settings.admin_api_key.get_secret_value()
        headers = auth_headers(base, key, data.admin_key, is_ours=url is None)
        super().__init__(base, "/admin/v1", headers, use_proxy=url is not None)

    def list_all(self, path: str, **query: Any) -> Iterator[dict[str, Any]]:
        """Yields the items of a list, and fetches its pages as they are needed."""
        cursor = None
        while True:
            page = self.call("GET", path, limit=1000, cursor=cursor, **query)
            yield from page["data"]
            cursor = page["next_cursor"]
            if not cursor:
                return


def _local_admin_url(settings: Settings, data: DataFolder) -> str:
    """The URL that the running server wrote down, unless the settings name a fixed port."""
    has_fixed_port = "admin_port" in settings.model_fields_set and settings.admin_port != 0
    if not has_fixed_port and data.admin_url.exists():
        return data.admin_url.read_text().strip()
    return f"http://127.0.0.1:{settings.admin_port}"
