"""`appliance keys`"""

import sys
from typing import Annotated, Any
from urllib.parse import quote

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
from appliance.cli.maintenance import RAW_ARGS, run_chore

Which = Annotated[str, typer.Argument(help="The key's id or name.")]
Scopes = Annotated[
    list[str] | None,
    typer.Option("--scope", "--scopes", help="inference, adapters, weights, metrics or admin."),
]
Models = Annotated[list[str] | None, typer.Option("--model", help="Default: all.")]
Tenant = Annotated[str | None, typer.Option(help="Keys of one tenant share a cache and a turn.")]
Expiry = Annotated[str | None, typer.Option(help="An RFC 3339 time.")]
Limit = Annotated[int | None, typer.Option()]
BudgetPeriod = Annotated[str | None, typer.Option(help="minute, hour, day, week or month.")]
Weight = Annotated[float | None, typer.Option(help="Its tenant's share of a busy engine.")]
_FIELDS = (
    "name scopes tenant models expires_at requests_per_minute tokens_per_minute max_concurrent "
    "token_budget budget_period weight"
)


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage API keys.", no_args_is_help=True)
    app.command("list")(list_keys)
    for command in create, show, update, rotate, revoke:
        app.command()(command)
    app.command(context_settings=RAW_ARGS)(recover)
    return app


def create(
    context: typer.Context,
    name: str,
    scopes: Scopes = None,
    tenant: Tenant = None,
    models: Models = None,
    expires_at: Expiry = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    max_concurrent: Limit = None,
    token_budget: Limit = None,
    budget_period: BudgetPeriod = None,
    weight: Weight = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print its secret, once."""
    _show_secret(AdminClient(url, key, data_dir).call("POST", "/keys", _fields(context)), as_json)


def update(
    context: typer.Context,
    which: Which,
    name: Annotated[str | None, typer.Option()] = None,
    scopes: Scopes = None,
    tenant: Tenant = None,
    models: Models = None,
    expires_at: Expiry = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    max_concurrent: Limit = None,
    token_budget: Limit = None,
    budget_period: BudgetPeriod = None,
    weight: Weight = None,
    clear: Annotated[list[str] | None, typer.Option(help="A limit to lift: token-budget.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Change a key."""
    client, cleared = AdminClient(url, key, data_dir), (n.replace("-", "_") for n in clear or ())
    show_one(
        client.call("PATCH", _path(client, which), dict.fromkeys(cleared) | _fields(context)),
        as_json,
    )


def list_keys(
    search: Annotated[str | None, typer.Option(help="Part of a name, tenant or id.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the keys."""
    rows = list(AdminClient(url, key, data_dir).pages("/keys", search=search))
    show_rows(rows, "id name prefix scopes tenant budget_used token_budget last_used_at", as_json)


def show(
    which: Which,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a key."""
    client = AdminClient(url, key, data_dir)
    show_one(client.call("GET", _path(client, which)), as_json)


def rotate(
    which: Which,
    grace_seconds: Annotated[float, typer.Option(help="How long the old secret works.")] = 0,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Give a key a new secret, and print it, once."""
    client, body = AdminClient(url, key, data_dir), {"grace_seconds": grace_seconds}
    _show_secret(client.call("POST", f"{_path(client, which)}/rotate", body), as_json)


def revoke(
    which: Which,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key, and end its running requests."""
    client = AdminClient(url, key, data_dir)
    client.call("DELETE", _path(client, which))
    show_one({"revoked": which}, as_json)


def recover(context: typer.Context) -> None:
    """Replace a lost admin key, on the appliance's host. Takes the flags of `serve`."""
    run_chore("recover", *context.args)


def key_id(client: AdminClient, which: str) -> str:
    named = client.call("GET", "/keys", name=which)["data"]
    return str(named[0]["id"]) if named else which


def _path(client: AdminClient, which: str) -> str:
    return f"/keys/{quote(key_id(client, which), safe='')}"


def _fields(context: typer.Context) -> dict[str, Any]:
    fields = sent(**{name: context.params[name] for name in _FIELDS.split()})
    fields["scopes"] = [scope for some in fields.get("scopes", ()) for scope in some.split(",")]
    return {name: value for name, value in fields.items() if value not in ([], ())}


def _show_secret(key: dict[str, Any], as_json: bool) -> None:
    """The secret alone goes to standard output, so that `KEY=$(...)` works."""
    if as_json:
        show_one(key, as_json)
        return
    print(f"The secret of {key['name']} ({key['id']}), shown only now:", file=sys.stderr)
    print(key["secret"])
