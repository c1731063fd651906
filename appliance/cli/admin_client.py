"""A plain HTTP client of our APIs, and how its answers are shown."""

import json
import secrets
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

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
from appliance.config.places import DataFolder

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


class Form:
    """An upload, which is read as it is sent."""

    def __init__(self, fields: Mapping[str, object], files: list[Path]) -> None:
        self.boundary = secrets.token_hex(16)
        self._fields = fields
        self._files = files

    def __iter__(self) -> Iterator[bytes]:
        head = f"--{self.boundary}\r\nContent-Disposition: form-data; name="
        for name, value in self._fields.items():
            yield f'{head}"{name}"\r\n\r\n{value}\r\n'.encode()
        for path in self._files:
            yield f'{head}"file"; filename="{quote(path.name)}"\r\n\r\n'.encode()
            with path.open("rb") as file:
                yield from iter(partial(file.read, 1 << 20), b"")
            yield b"\r\n"
        yield f"--{self.boundary}--\r\n".encode()


class HttpClient:
    def __init__(self, url: str, prefix: str, headers: dict[str, str]) -> None:
        self._url = url
        self._prefix = prefix
        self._headers = headers

    def open(self, method: str, path: str, body: object = None, **query: Any) -> HTTPResponse:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        data: Iterable[bytes] | bytes | None = None
        kind = "application/json"
        if isinstance(body, Form):
            data, kind = body, f"multipart/form-data; boundary={body.boundary}"
        elif body is not None:
            data = json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self._url}{self._prefix}{path}?{given}", data, {"Content-Type": kind}, method=method
        )
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=3600)
        except urllib.error.HTTPError as error:
            raise CommandError(f"{error.code}: {error_message(error.read().decode())}") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise CommandError(f"no answer from {self._url} ({reason}): is it running?") from None
        return response

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        with self.open(method, path, body, **query) as response:
            return json.loads(response.read() or "null")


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
