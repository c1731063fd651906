"""`appliance adapters`"""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from appliance.cli.admin_client import (
    AdminClient,
    AdminKey,
    AdminUrl,
    AsJson,
    Form,
    sent,
    show_one,
    show_rows,
)
from appliance.cli.connection import CommandError, DataDir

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
    pinned: Pinned = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter. Requests then name it as their model."""
    body = _body(source, name=name, pinned=pinned)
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
    path, body = f"{_path(name)}/rollback", sent(version=version)
    _show(AdminClient(url, key, data_dir).call("POST", path, body), as_json)


def list_adapters(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the adapters."""
    rows = list(AdminClient(url, key, data_dir).pages("/adapters"))
    show_rows(rows, "name version rank status residency pinned source", as_json)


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
    show_one({"deleted": name}, as_json)


def _body(source: str | None, **fields: Any) -> object:
    local = Path(source or "").expanduser()
    if not source or not local.exists():
        return sent(source=source, **fields)
    if not local.is_dir():
        return Form(sent(**fields), [local])
    weights = [local / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
    files = [local / "adapter_config.json", next(filter(Path.exists, weights), weights[0])]
    if missing := [file.name for file in files if not file.exists()]:
        raise CommandError(f"{local} has no {missing[0]}: name the folder that PEFT saved")
    return Form(sent(**fields), files)


def _path(name: str) -> str:
    return f"/adapters/{quote(name, safe='')}"


def _show(adapter: dict[str, Any], as_json: bool) -> None:
    versions = [] if as_json else adapter.pop("versions")
    show_one(adapter, as_json)
    if len(versions) > 1:
        print()
        show_rows(versions, "version created_at rank source digest", as_json=False)
