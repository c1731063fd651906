"""`appliance batch`: runs files of requests through the Batch API."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from appliance.cli.connection import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    DataDir,
    Url,
    base_url,
    data_port_headers,
)
from appliance.cli.http_client import Form, HttpClient, path_segment
from appliance.cli.output import AsJson, print_fields, print_table
from appliance.web.jsonl import NotJsonLinesError, read_lines

Output = Annotated[Path | None, typer.Option("--output", "-o", help="Where the results go.")]
_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
_POLL_SECONDS = 0.5
_MAX_OUTAGE_SECONDS = 300  # Polling outlasts a server's restart.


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
    output = output or file.with_name(f"{file.stem}.results.jsonl")
    _check_output(output)
    client = _client(url, api_key, data_dir)
    endpoint = endpoint or _first_url(file)
    uploaded = client.call("POST", "/files", Form({"purpose": "batch"}, [file]))
    batch = client.call("POST", "/batches", {"input_file_id": uploaded["id"], "endpoint": endpoint})
    print(f"It goes on if you leave: appliance batch results {batch['id']}", file=sys.stderr)
    _save_results(client, batch["id"], output)


def results(
    batch: str,
    output: Output = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Wait for a batch, and save its results."""
    batch_id = path_segment(batch)
    output = output or Path(f"{batch_id}.results.jsonl")
    _check_output(output)
    _save_results(_client(url, api_key, data_dir), batch_id, output)


def cancel(
    batch: str,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Stop a batch. The results so far are kept."""
    answer = _client(url, api_key, data_dir).call("POST", f"/batches/{path_segment(batch)}/cancel")
    print_fields(answer if as_json else _summary(answer), as_json)


def list_batches(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the latest hundred batches."""
    rows = _client(url, api_key, data_dir).call("GET", "/batches")["data"]
    if not as_json:
        rows = [_summary(batch) for batch in rows]
    print_table(rows, "id status total completed failed", as_json)


def _client(url: str, key: str | None, data_dir: Path | None) -> HttpClient:
    return HttpClient(base_url(url), "/v1", data_port_headers(url, key, data_dir))


def _summary(batch: dict[str, Any]) -> dict[str, Any]:
    return {"id": batch["id"], "status": batch["status"], **batch["request_counts"]}


def _errors_path(output: Path) -> Path:
    return output.with_name(f"{output.stem.removesuffix('.results')}.errors.jsonl")


def _check_output(output: Path) -> None:
    """Refuses, before any work, an output file that exists or cannot be created."""
    for path in output, _errors_path(output):
        if path.exists():
            raise CommandError(f"{path} exists: choose another with --output")
        if not path.parent.is_dir():
            raise CommandError(f"{path} is in no folder: choose another with --output")


def _first_url(file: Path) -> str:
    """The endpoint that the first row with a `url` names."""
    try:
        for line in read_lines(file, 16 << 20):
            if isinstance(line.value, dict) and isinstance(line.value.get("url"), str):
                return str(line.value["url"])
    except NotJsonLinesError as error:
        raise CommandError(f"{file}: {error}") from None
    raise CommandError(f"no row of {file} has a url: add one, or pass --endpoint")


def _save_results(client: HttpClient, batch_id: str, output: Path) -> None:
    """Waits for a batch, and saves its results and errors. Exits with 1 if any row failed."""
    batch = _wait_for_batch(client, batch_id)
    if batch["errors"] and batch["errors"]["data"]:
        error = batch["errors"]["data"][0]
        where = f"line {error['line']}: " if error["line"] else ""
        raise CommandError(where + error["message"])
    num_completed = batch["request_counts"]["completed"]
    num_errors = batch["request_counts"]["total"] - num_completed
    if batch["output_file_id"]:
        client.download(f"/files/{batch['output_file_id']}/content", output)
        print(f"Saved {num_completed:,} results in {output}")
    if batch["error_file_id"]:
        client.download(f"/files/{batch['error_file_id']}/content", _errors_path(output))
        print(f"Saved {num_errors:,} errors in {_errors_path(output)}")
    if num_errors:
        raise typer.Exit(1)


def _wait_for_batch(client: HttpClient, batch_id: str) -> dict[str, Any]:
    """Polls a batch behind a progress bar, and returns its final state."""
    batch: dict[str, Any] = client.call("GET", f"/batches/{batch_id}")
    answered_at = time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("")
        while True:
            counts = batch["request_counts"]
            num_done = counts["completed"] + counts["failed"]
            total = counts["total"] or None  # Unknown while the file is validated.
            bar.update(task, description=batch["status"], completed=num_done, total=total)
            if batch["status"] in _FINAL_STATUSES:
                return batch
            time.sleep(_POLL_SECONDS)
            try:
                batch = client.call("GET", f"/batches/{batch_id}")
                answered_at = time.monotonic()
            except CommandError:
                if time.monotonic() - answered_at > _MAX_OUTAGE_SECONDS:
                    raise
