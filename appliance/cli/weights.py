"""`appliance weights`: manages weight versions."""

from pathlib import Path
from typing import Annotated

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl, Model
from appliance.cli.connection import DataDir
from appliance.cli.http_client import path_segment, without_none
from appliance.cli.output import AsJson, print_fields, print_table

Running = Annotated[
    str, typer.Option(help="What running requests do: wait, abort, recompute or in_place.")
]


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage the weights' versions.", no_args_is_help=True)
    app.command("list")(list_versions)
    for command in load, activate, groups:
        app.command()(command)
    return app


def list_versions(
    model: Model = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the versions."""
    rows = list(AdminClient(url, key, data_dir).list_all("/weight-versions", model=model))
    print_table(rows, "version active restorable created_at id source", as_json)


def load(
    version: str,
    model_path: Annotated[str, typer.Argument(help="A Hub id, or a folder under an import root.")],
    model: Model = None,
    running: Running = "wait",
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Serve a checkpoint as a new version."""
    path = str(Path(model_path).absolute()) if Path(model_path).exists() else model_path
    body = without_none(model=model, version=version, model_path=path, running_requests=running)
    print_fields(AdminClient(url, key, data_dir).call("POST", "/weight-versions", body), as_json)


def activate(
    version: Annotated[str, typer.Argument(help="A label, or an id.")],
    model: Model = None,
    running: Running = "wait",
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Serve an earlier version again."""
    path = f"/weight-versions/{path_segment(version)}/activate"
    body = without_none(model=model, running_requests=running)
    print_fields(AdminClient(url, key, data_dir).call("POST", path, body), as_json)


def groups(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the trainers' groups."""
    rows = list(AdminClient(url, key, data_dir).list_all("/weight-groups"))
    print_table(rows, "name status backend master_address master_port error", as_json)
