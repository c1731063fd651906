"""The HTTP client of the commands."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from appliance.cli.connection import (
    CommandError,
    error_message,
)

_TIMEOUT_SECONDS = 3600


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
                    params=without_none(**query),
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


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def path_segment(name: str) -> str:
    """A name or an id, escaped for a URL's path."""
    return quote(name, safe="")
