"""appliance batch"""

import sys
import time
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from appliance.cli.admin_client import AsJson, Form, HttpClient, show_one, show_rows
from appliance.cli.connection import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    DataDir,
    Url,
    base_url,
    data_port_headers,
)
from appliance.web.jsonl import NotJsonLinesError, read_lines

Output = Annotated[Path | None, typer.Option("--output", "-o", help="Where the results go.")]
_ENDED = ("completed", "failed", "expired", "cancelled")
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 300  # For a server that restarts.


def commands() -> typer.Typer:
    app = typer.Typer(help="Run files of requests with spare capacity.", no_args_is_help=True)
    for command in run, results, cancel:
        app.command()(command)
    app.command("list")(list_batches)
    return app


def run(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="In JSONL.")],
    output: Output = None,
    endpoint: Annotated[str | None, typer.Option(help="Default: the first row's url.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Upload a file, show its progress, and save the results beside it."""
    output = _free(output or file.with_name(f"{file.stem}.results.jsonl"))
    client, endpoint = _client(url, api_key, data_dir), endpoint or _first_url(file)
    uploaded = client.call("POST", "/files", Form({"purpose": "batch"}, [file]))
    batch = client.call("POST", "/batches", {"input_file_id": uploaded["id"], "endpoint": endpoint})
    print(f"It goes on if you leave: appliance batch results {batch['id']}", file=sys.stderr)
    _collect(client, batch["id"], output)


def results(
    batch: str,
    output: Output = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Wait for a batch, and save its results."""
    name = quote(batch, safe="")
    _collect(_client(url, api_key, data_dir), name, _free(output or Path(f"{name}.results.jsonl")))


def cancel(
    batch: str,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Stop a batch. The results so far are kept."""
    answer = _client(url, api_key, data_dir).call(
        "POST", f"/batches/{quote(batch, safe='')}/cancel"
    )
    show_one(answer if as_json else _summary(answer), as_json)


def list_batches(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """The latest hundred."""
    rows = _client(url, api_key, data_dir).call("GET", "/batches")["data"]
    show_rows(
        rows if as_json else [*map(_summary, rows)], "id status total completed failed", as_json
    )


def _client(url: str, key: str | None, data_dir: Path | None) -> HttpClient:
    return HttpClient(base_url(url), "/v1", data_port_headers(url, key, data_dir))


def _summary(batch: dict[str, Any]) -> dict[str, Any]:
    return {"id": batch["id"], "status": batch["status"], **batch["request_counts"]}


def _errors_path(output: Path) -> Path:
    return output.with_name(f"{output.stem.removesuffix('.results')}.errors.jsonl")


def _free(output: Path) -> Path:
    for path in output, _errors_path(output):
        if path.exists() or not path.parent.is_dir():
            fault = "exists" if path.exists() else "is in no folder"
            raise CommandError(f"{path} {fault}: choose another with --output")
    return output


def _first_url(file: Path) -> str:
    try:
        for line in read_lines(file, 16 << 20):
            if isinstance(line.value, dict) and isinstance(line.value.get("url"), str):
                return str(line.value["url"])
    except NotJsonLinesError as error:
        raise CommandError(f"{file}: {error}") from None
    raise CommandError(f"no row of {file} has a url: add one, or pass --endpoint")


def _collect(client: HttpClient, name: str, output: Path) -> None:
    batch = _follow(client, name)
    for error in batch["errors"]["data"] if batch["errors"] else ():
        raise CommandError(f"line {error['line']}: " * bool(error["line"]) + error["message"])
    counts = batch["request_counts"]
    done, rest = counts["completed"], counts["total"] - counts["completed"]
    for file, path, what in [
        (batch["output_file_id"], output, f"{done:,} results"),
        (batch["error_file_id"], _errors_path(output), f"{rest:,} errors"),
    ]:
        if file:
            try:
                with (
                    client.download(f"/files/{file}/content") as chunks,
                    path.open("wb") as target,
                ):
                    target.writelines(chunks)
            except OSError as error:
                raise CommandError(f"cannot save {path} ({error}); the server keeps it") from None
            print(f"Saved {what} in {path}")
    if rest:
        raise typer.Exit(1)


def _follow(client: HttpClient, name: str) -> dict[str, Any]:
    batch: dict[str, Any] = client.call("GET", f"/batches/{name}")
    columns, answered_at = (*Progress.get_default_columns(), MofNCompleteColumn()), time.monotonic()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("")
        while True:
            counts = batch["request_counts"]
            done, total = counts["completed"] + counts["failed"], counts["total"] or None
            bar.update(task, description=batch["status"], completed=done, total=total)
            if batch["status"] in _ENDED:
                return batch
            time.sleep(_POLL_SECONDS)
            try:
                batch, answered_at = client.call("GET", f"/batches/{name}"), time.monotonic()
            except CommandError:
                if time.monotonic() - answered_at > _PATIENCE_SECONDS:
                    raise
