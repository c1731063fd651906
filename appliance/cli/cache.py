"""`appliance cache`: flushes the prefix cache."""

from typing import Annotated

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import DataDir
from appliance.cli.http_client import without_none
from appliance.cli.output import AsJson, print_fields, print_table


def commands() -> typer.Typer:
    app = typer.Typer(help="Flush the prefix cache.", no_args_is_help=True)
    app.command()(flush)
    app.command("list")(list_flushes)
    return app


def flush(
    model: Annotated[str | None, typer.Option(help="Default: all.")] = None,
    tenant: Annotated[
        str | None, typer.Option(help="A private tenant goes by its key's name. Default: all.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="Default: all, and the base model.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Evict cached prefixes. Running requests go on."""
    body = without_none(model=model, tenant=tenant, adapter=adapter)
    print_fields(AdminClient(url, key, data_dir).call("POST", "/cache-flushes", body), as_json)


def list_flushes(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List past flushes."""
    rows = list(AdminClient(url, key, data_dir).list_all("/cache-flushes"))
    print_table(rows, "id created_at model tenant_name adapter tokens_freed", as_json)
