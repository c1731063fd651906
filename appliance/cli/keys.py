"""`appliance keys`: manages API keys."""

import re
import sys
from typing import Annotated, Any

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import CommandError, DataDir
from appliance.cli.http_client import path_segment, without_none
from appliance.cli.maintenance import RAW_ARGS, run_maintenance
from appliance.cli.output import AsJson, print_fields, print_table

KeyName = Annotated[str, typer.Argument(help="The key's id or name.")]
Scopes = Annotated[
    list[str] | None,
    typer.Option(
        "--scope", "--scopes", help="inference, adapters, weights, metrics, tenant, admin."
    ),
]
Models = Annotated[list[str] | None, typer.Option("--model", help="Default: all.")]
Tenant = Annotated[
    str | None, typer.Option(help="Keys of one tenant share its limits, cache and fair share.")
]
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
    which: KeyName,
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
    client = AdminClient(url, key, data_dir)
    cleared = {limit.replace("-", "_"): None for limit in clear or ()}
    print_fields(client.call("PATCH", _path(client, which), cleared | _fields(context)), as_json)


def list_keys(
    search: Annotated[str | None, typer.Option(help="Part of a name, tenant or id.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the keys."""
    rows = list(AdminClient(url, key, data_dir).list_all("/keys", search=search))
    print_table(rows, "id name prefix scopes tenant budget_used token_budget last_used_at", as_json)


def show(
    which: KeyName,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a key."""
    client = AdminClient(url, key, data_dir)
    print_fields(client.call("GET", _path(client, which)), as_json)


def rotate(
    which: KeyName,
    grace_seconds: Annotated[float, typer.Option(help="How long the old secret works.")] = 0,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Give a key a new secret, and print it, once."""
    client = AdminClient(url, key, data_dir)
    body = {"grace_seconds": grace_seconds}
    _show_secret(client.call("POST", f"{_path(client, which)}/rotate", body), as_json)


def revoke(
    which: KeyName,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key, and end its running requests."""
    client = AdminClient(url, key, data_dir)
    client.call("DELETE", _path(client, which))
    print_fields({"revoked": which}, as_json)


def recover(context: typer.Context) -> None:
    """Replace a lost admin key, on the appliance's host. Takes the flags of `serve`."""
    run_maintenance("recover", *context.args)


def _path(client: AdminClient, name_or_id: str) -> str:
    if re.fullmatch("key_[0-9a-f]{16}", name_or_id):  # An id, whatever names there are.
        return f"/keys/{name_or_id}"
    named = client.call("GET", "/keys", name=name_or_id)["data"]
    if len(named) > 1:  # A lead's keys need names that differ only within their tenant.
        ids = ", ".join(f"{key['id']} of {key['tenant']!r}" for key in named)
        raise CommandError(f"{len(named)} keys are named {name_or_id!r}: give an id ({ids})")
    key_id = named[0]["id"] if named else name_or_id
    return f"/keys/{path_segment(key_id)}"


def _fields(context: typer.Context) -> dict[str, Any]:
    """The key's fields that the command line gave. A --scope may hold several, with commas."""
    fields = without_none(**{name: context.params[name] for name in _FIELDS.split()})
    fields["scopes"] = [scope for some in fields.get("scopes", ()) for scope in some.split(",")]
    return {name: value for name, value in fields.items() if value not in ([], ())}


def _show_secret(key: dict[str, Any], as_json: bool) -> None:
    """Prints a new key. Only its secret goes to standard output, so that `KEY=$(...)` works."""
    if as_json:
        print_fields(key, as_json)
        return
    print(f"The secret of {key['name']} ({key['id']}), shown only now:", file=sys.stderr)
    print(key["secret"])
