"""`appliance cache`"""

from typing import Annotated

import typer

from appliance.cli.admin_client import (
    AdminClient,
    AdminKey,
    AdminUrl,
    AsJson,
    sent,
    show_one,
    show_rows,
)
from appliance.cli.connection import DataDir


def commands() -> typer.Typer:
    app = typer.Typer(help="Flush the prefix cache.", no_args_is_help=True)
    app.command()(flush)
    app.command("list")(list_flushes)
    return app


def flush(
    tenant: Annotated[
        str | None, typer.Option(help="A key's own goes by the key's name. Default: all.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="Default: all, and the base model.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Forget cached prefixes. Running requests go on."""
    body = sent(tenant=tenant, adapter=adapter)
    show_one(AdminClient(url, key, data_dir).call("POST", "/cache-flushes", body), as_json)


def list_flushes(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List past flushes."""
    rows = list(AdminClient(url, key, data_dir).pages("/cache-flushes"))
    show_rows(rows, "id created_at tenant_name adapter tokens_freed", as_json)
