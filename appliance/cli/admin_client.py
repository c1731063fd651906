"""A plain HTTP client of our APIs, and how its answers are shown."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from appliance.cli.connection import (
    CommandError,
    auth_headers,
    base_url,
    error_message,
    local_settings,
)
from appliance.config.paths import DataFolder

_TIMEOUT_SECONDS = 3600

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class Form(NamedTuple):
    """A multipart upload."""

    fields: Mapping[str, object]
    files: list[Path]


class HttpClient:
    """Calls one of our APIs, and turns each failure into a `CommandError`."""

    def __init__(self, url: str, prefix: str, headers: dict[str, str]) -> None:
        self._url = url
        self._prefix = prefix
        self._headers = headers

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """Sends JSON or a `Form`, and returns the reply's JSON."""
        with self._request(method, path, body, query) as response:
            return json.loads(response.read() or "null")

    @contextmanager
    def download(self, path: str, **query: Any) -> Iterator[Iterator[bytes]]:
        """The chunks of a reply's body, once the server has accepted the request."""
        with self._request("GET", path, None, query) as response:
            yield response.iter_bytes()

    @contextmanager
    def _request(
        self, method: str, path: str, body: object, query: Mapping[str, Any]
    ) -> Iterator[httpx.Response]:
        with ExitStack() as files:
            content: dict[str, Any] = {"json": body}
            if isinstance(body, Form):
                content = {
                    "data": body.fields,
                    "files": [("file", files.enter_context(f.open("rb"))) for f in body.files],
                }
            try:
                with httpx.stream(
                    method,
                    f"{self._url}{self._prefix}{path}",
                    params=sent(**query),
                    headers=self._headers,
                    timeout=_TIMEOUT_SECONDS,
                    **content,
                ) as response:
                    if not response.is_success:
                        response.read()
                        message = error_message(response.text)
                        raise CommandError(f"{response.status_code}: {message}")
                    yield response
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                message = f"no answer from {self._url} ({error}): is it running?"
                raise CommandError(message) from None


class AdminClient(HttpClient):
    def __init__(self, url: str | None, key: str | None, data_dir: Path | None) -> None:
        settings = local_settings(data_dir)
        data = DataFolder(settings.data_dir)
        own = f"http://127.0.0.1:{settings.admin_port}"
        if "admin_port" not in settings.model_fields_set or not settings.admin_port:
            own = data.admin_url.read_text().strip() if data.admin_url.exists() else own
        base = base_url(url or own).removesuffix("/admin")
        key = key or (settings.admin_api_key.get_secret_value() if settings.admin_api_key else None)
        super().__init__(
            base, "/admin/v1", auth_headers(base, key, data.admin_key, is_ours=url is None)
        )

    def pages(self, path: str, **query: Any) -> Iterator[dict[str, Any]]:
        cursor = None
        while True:
            page = self.call("GET", path, limit=1000, cursor=cursor, **query)
            yield from page["data"]
            if not (cursor := page["next_cursor"]):
                return


def sent(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def show_rows(rows: list[dict[str, Any]], columns: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"data": rows, "next_cursor": None}, indent=2))
        return
    table = Table(*(name.replace("_", " ") for name in columns.split()), box=None)
    for row in rows:
        table.add_row(*(_cell(name, row.get(name)) for name in columns.split()))
    _print(table)


def show_one(fields: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    table = Table(box=None, show_header=False)
    for name, value in fields.items():
        table.add_row(name.replace("_", " "), _cell(name, value))
    _print(table)


def _print(table: Table) -> None:
    Console(width=10_000).print(table)  # A cut id or secret is of no use; long lines may wrap.


def _cell(name: str, value: Any) -> Text:
    """As `Text`, so that no name is read as markup."""
    if value is None:
        return Text("-")
    if isinstance(value, list):
        return Text(", ".join(map(str, value)))
    if name == "time" or name.endswith("_at"):
        return Text(f"{value[:19]}Z")
    text = f"{value:,}" if type(value) is int and name != "pid" else str(value)
    return Text(text if text.isprintable() else ascii(text))
