"""The HTTP client of the commands: httpx, with each failure turned into a `CommandError`."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

from appliance.cli.connection import CommandError, error_message, is_loopback

if TYPE_CHECKING:  # It is imported on first use, so that `appliance --help` starts without it.
    import httpx

_TIMEOUT_SECONDS = 3600


class Form(NamedTuple):
    """A multipart upload."""

    fields: Mapping[str, object]
    files: list[Path]


class HttpClient:
    """A client of one of our APIs. No redirect is followed, so the key goes to `url` alone."""

    def __init__(
        self, url: str, prefix: str, headers: dict[str, str], *, use_proxy: bool = True
    ) -> None:
        """A loopback `url` is never reached through a proxy, which would see this host's key."""
        import httpx

        self._url = url
        self._prefix = prefix
        proxy = _environment_proxy(url) if use_proxy and not is_loopback(url) else None
        try:
            transport = httpx.HTTPTransport(
                verify=ssl.create_default_context(),  # The system's CAs, with a company's own.
                proxy=proxy,
                limits=httpx.Limits(max_keepalive_connections=0),  # So nothing is left to close.
            )
        except (ImportError, ValueError):
            raise CommandError("the proxy must be an HTTP one: check HTTP(S)_PROXY") from None
        self._http = httpx.Client(transport=transport, headers=headers, timeout=_TIMEOUT_SECONDS)

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """Sends JSON or a `Form`, and returns the reply's JSON."""
        with self.stream(method, path, body, **query) as chunks:
            content = b"".join(chunks)
        try:
            return json.loads(content or "null")
        except ValueError:
            raise CommandError(f"the reply from {self._url} is not JSON: check --url") from None

    def download(self, path: str, target: Path, **query: Any) -> None:
        """Saves a reply's body. A file that could not be completed is removed."""
        with self.stream("GET", path, **query) as chunks:
            try:
                with ExitStack() as on_failure, target.open("wb") as file:
                    if target.is_file() and not target.is_symlink():  # Unlike /dev/stdout.
                        on_failure.callback(target.unlink)
                    file.writelines(chunks)
                    file.flush()
                    on_failure.pop_all()
            except OSError as error:
                message = f"cannot save {target} ({error.strerror}); the server keeps it"
                raise CommandError(message) from None

    @contextmanager
    def stream(
        self, method: str, path: str, body: object = None, **query: Any
    ) -> Iterator[Iterator[bytes]]:
        """Sends a request, and gives the chunks of the reply's body if the status is a success."""
        import httpx

        with ExitStack() as stack:
            request = self._build_request(method, path, body, query, stack)
            try:
                response = self._http.send(request, stream=True)
            except httpx.HTTPError as error:
                message = f"no answer from {self._url} ({error}): is it running?"
                raise CommandError(message) from None
            stack.callback(response.close)
            try:
                _check_status(response)
                yield response.iter_bytes()
            except httpx.HTTPError as error:
                raise CommandError(f"lost the connection to {self._url} ({error})") from None

    def _build_request(
        self, method: str, path: str, body: object, query: Mapping[str, Any], stack: ExitStack
    ) -> "httpx.Request":
        import httpx

        content: dict[str, Any] = {"json": body}
        if isinstance(body, Form):
            files = [("file", (file.name, _open_upload(file, stack))) for file in body.files]
            content = {"data": body.fields, "files": files}
        url = f"{self._url}{self._prefix}{path}"
        try:
            return self._http.build_request(method, url, params=without_none(**query), **content)
        except (httpx.InvalidURL, ValueError) as error:
            raise CommandError(f"cannot send this to {self._url}: {error}") from None


def without_none(**fields: Any) -> dict[str, Any]:
    """The fields that were given."""
    return {name: value for name, value in fields.items() if value is not None}


def path_segment(name: str) -> str:
    """A name or an id, escaped for a URL's path."""
    if name in (".", ".."):  # httpx would resolve these, and so call another route.
        return name.replace(".", "%2E")
    return quote(name, safe="")


def _environment_proxy(url: str) -> str | None:
    """The proxy that HTTP_PROXY or HTTPS_PROXY names for a URL, unless NO_PROXY exempts it.

    httpx would also read ALL_PROXY, and raise at a SOCKS proxy that is meant for other programs.
    """
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _open_upload(path: Path, stack: ExitStack) -> IO[bytes] | bytes:
    """A file's content for httpx. A pipe is read first, since httpx takes its size for 0."""
    try:
        return stack.enter_context(path.open("rb")) if path.is_file() else path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


def _check_status(response: "httpx.Response") -> None:
    if response.is_success:
        return
    if response.has_redirect_location:
        location = response.headers["Location"]
        message = f"the server redirects to {location!r}: if you trust that, name it in --url"
    else:
        response.read()
        message = error_message(response.text)
    raise CommandError(f"{response.status_code}: {message}")
