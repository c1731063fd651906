"""`appliance adapters`: manages LoRA adapters."""

from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl, Model
from appliance.cli.connection import CommandError, DataDir
from appliance.cli.http_client import Form, path_segment, without_none
from appliance.cli.output import AsJson, print_fields, print_table

_SOURCE = "A folder or zip here, which is uploaded; or a Hub id, or a folder on the server."
Pinned = Annotated[bool | None, typer.Option("--pinned/--unpinned", help="Keep it on the device.")]


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage LoRA adapters.", no_args_is_help=True)
    app.command("list")(list_adapters)
    for command in create, show, update, rollback, delete:
        app.command()(command)
    return app


def create(
    name: str,
    source: Annotated[str, typer.Argument(help=_SOURCE)],
    model: Model = None,
    pinned: Pinned = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter of a model. Requests then name it as their model."""
    body = _body(source, name=name, model=model, pinned=pinned)
    _show(AdminClient(url, key, data_dir).call("POST", "/adapters", body), as_json)


def update(
    name: str,
    source: Annotated[str | None, typer.Argument(help=_SOURCE)] = None,
    pinned: Pinned = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Make a new version, or change the pin. Running requests finish on the old version."""
    body = _body(source, pinned=pinned)
    _show(AdminClient(url, key, data_dir).call("PUT", _path(name), body), as_json)


def rollback(
    name: str,
    version: Annotated[int | None, typer.Option(help="Default: the one before.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Serve another of its versions."""
    client = AdminClient(url, key, data_dir)
    _show(client.call("POST", f"{_path(name)}/rollback", without_none(version=version)), as_json)


def list_adapters(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the adapters."""
    rows = list(AdminClient(url, key, data_dir).list_all("/adapters"))
    print_table(rows, "name version rank status residency pinned model source", as_json)


def show(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show an adapter and its versions."""
    _show(AdminClient(url, key, data_dir).call("GET", _path(name)), as_json)


def delete(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete an adapter with all its versions."""
    AdminClient(url, key, data_dir).call("DELETE", _path(name))
    print_fields({"deleted": name}, as_json)


def _body(source: str | None, **fields: Any) -> object:
    """A form that uploads `source` if it exists here, or else JSON that names it to the server."""
    local = Path(source or "").expanduser()
    if not source or not local.exists():
        return without_none(source=source, **fields)
    if not local.is_dir():
        return Form(without_none(**fields), [local])
    weights = local / "adapter_model.safetensors"
    if not weights.exists() and (local / "adapter_model.bin").exists():
        weights = local / "adapter_model.bin"
    files = [local / "adapter_config.json", weights]
    if missing := [file.name for file in files if not file.exists()]:
        raise CommandError(f"{local} has no {missing[0]}: name the folder that PEFT saved")
    return Form(without_none(**fields), files)


def _path(name: str) -> str:
    return f"/adapters/{path_segment(name)}"


def _show(adapter: dict[str, Any], as_json: bool) -> None:
    versions = [] if as_json else adapter.pop("versions")
    print_fields(adapter, as_json)
    if len(versions) > 1:
        print()
        print_table(versions, "version created_at rank source digest", as_json=False)
