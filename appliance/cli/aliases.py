"""`appliance aliases`: manages the names that stand for a model."""

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import DataDir
from appliance.cli.http_client import path_segment
from appliance.cli.output import AsJson, print_fields, print_table


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage aliases of models.", no_args_is_help=True)
    app.command("list")(list_aliases)
    app.command("set")(set_alias)
    app.command()(delete)
    return app


def set_alias(
    alias: str,
    model: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Make an alias of a model or an adapter, or move it."""
    client = AdminClient(url, key, data_dir)
    print_fields(client.call("PUT", f"/aliases/{path_segment(alias)}", {"model": model}), as_json)


def list_aliases(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the aliases."""
    rows = list(AdminClient(url, key, data_dir).list_all("/aliases"))
    print_table(rows, "alias model updated_at", as_json)


def delete(
    alias: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete an alias. Its model stays."""
    AdminClient(url, key, data_dir).call("DELETE", f"/aliases/{path_segment(alias)}")
    print_fields({"deleted": alias}, as_json)
