"""`appliance profiles`: records and fetches profiles of the engine."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl, Model
from appliance.cli.connection import DataDir
from appliance.cli.http_client import path_segment, without_none
from appliance.cli.output import AsJson, print_fields, print_table


def commands() -> typer.Typer:
    app = typer.Typer(help="Profile the engine while it serves.", no_args_is_help=True)
    app.command("list")(list_profiles)
    for command in start, stop, show, trace, delete:
        app.command()(command)
    return app


def start(
    model: Model = None,
    num_steps: Annotated[int | None, typer.Option()] = None,
    duration_seconds: Annotated[float | None, typer.Option()] = None,
    by_stage: Annotated[
        bool, typer.Option(help="Profile prefill and decode steps separately.")
    ] = False,
    activities: Annotated[str, typer.Option(help="Any of CPU, GPU and MEM.")] = "CPU,GPU",
    wait: Annotated[bool, typer.Option(help="Wait until the session has ended.")] = False,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Start a session. With no steps or duration, it runs until it is stopped."""
    client = AdminClient(url, key, data_dir)
    body = without_none(
        model=model, num_steps=num_steps, duration_seconds=duration_seconds, by_stage=by_stage
    )
    profile = client.call("POST", "/profiles", body | {"activities": activities.split(",")})
    while wait and profile["status"] == "running":
        time.sleep(0.5)
        profile = client.call("GET", _path(profile["id"]))
    _show(profile, as_json)


def stop(
    profile_id: Annotated[str, typer.Argument()] = "current",
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Stop the running session, and show its summary."""
    _show(AdminClient(url, key, data_dir).call("POST", f"{_path(profile_id)}/stop"), as_json)


def list_profiles(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the sessions."""
    rows = list(AdminClient(url, key, data_dir).list_all("/profiles"))
    print_table(rows, "id model status created_at num_steps duration_seconds by_stage", as_json)


def show(
    profile_id: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a session and its summary."""
    _show(AdminClient(url, key, data_dir).call("GET", _path(profile_id)), as_json)


def trace(
    profile_id: str,
    output: Annotated[Path | None, typer.Option(help="Default: ID.trace.json.gz.")] = None,
    stage: Annotated[str | None, typer.Option(help="prompt or decode.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Save a session's trace, for https://ui.perfetto.dev."""
    client = AdminClient(url, key, data_dir)
    output = output or Path(f"{profile_id}.trace.json.gz")
    client.download(f"{_path(profile_id)}/trace", output, stage=stage)
    print_fields({"saved": str(output)}, as_json)


def delete(
    profile_id: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete a session and its trace."""
    AdminClient(url, key, data_dir).call("DELETE", _path(profile_id))
    print_fields({"deleted": profile_id}, as_json)


def _path(profile_id: str) -> str:
    return f"/profiles/{path_segment(profile_id)}"


def _show(profile: dict[str, Any], as_json: bool) -> None:
    """Prints a session with its top kernels, and exits with 1 if it has failed."""
    summary = None if as_json else profile.pop("summary")
    print_fields(profile, as_json)
    if summary:
        stages = summary["stages"] or {"all": summary}
        for stage, part in stages.items():
            idle = f"{part['idle_share']:.0%} idle"
            print(f"\n{stage}: {part['steps']} steps in {part['wall_ms']:.1f} ms, {idle}")
            print_table(part["top_kernels"][:10], "share total_ms calls name", as_json=False)
    if profile["status"] == "failed":
        raise typer.Exit(1)
