"""`appliance tenants`: manages teams, and the limits that their keys share."""

import sys
from typing import Annotated, Any

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import DataDir
from appliance.cli.http_client import path_segment, without_none
from appliance.cli.keys import BudgetPeriod, Limit, Models
from appliance.cli.output import AsJson, print_fields, print_table

SpendLimit = Annotated[str | None, typer.Option(help="Money in each budget period, such as 500.")]
Weight = Annotated[float | None, typer.Option(help="Its share of a busy engine.")]
AlertAt = Annotated[
    list[float] | None, typer.Option(help="A share of a budget. Repeatable. Default: 0.8 and 1.")
]
WebhookUrl = Annotated[str | None, typer.Option(help="Where alerts are posted.")]
LeadGroups = Annotated[
    list[str] | None, typer.Option("--lead-group", help="A group of its leads. Repeatable.")
]
MemberGroups = Annotated[
    list[str] | None, typer.Option("--member-group", help="A group of its members. Repeatable.")
]
_LISTS = "alert_at", "lead_groups", "member_groups"
_FIELDS = (
    "models requests_per_minute tokens_per_minute max_concurrent token_budget spend_limit "
    "budget_period weight webhook_url"
)


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage tenants, such as teams.", no_args_is_help=True)
    app.command("list")(list_tenants)
    for command in create, show, update, delete:
        app.command()(command)
    return app


def create(
    context: typer.Context,
    name: str,
    models: Models = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    max_concurrent: Limit = None,
    token_budget: Limit = None,
    spend_limit: SpendLimit = None,
    budget_period: BudgetPeriod = None,
    weight: Weight = None,
    alert_at: AlertAt = None,
    webhook_url: WebhookUrl = None,
    lead_groups: LeadGroups = None,
    member_groups: MemberGroups = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Make a tenant. Its limits hold for all of its keys together."""
    body = {"name": name} | _fields(context)
    _print_tenant(AdminClient(url, key, data_dir).call("POST", "/tenants", body), as_json)


def update(
    context: typer.Context,
    name: str,
    models: Models = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    max_concurrent: Limit = None,
    token_budget: Limit = None,
    spend_limit: SpendLimit = None,
    budget_period: BudgetPeriod = None,
    weight: Weight = None,
    alert_at: AlertAt = None,
    webhook_url: WebhookUrl = None,
    lead_groups: LeadGroups = None,
    member_groups: MemberGroups = None,
    clear: Annotated[list[str] | None, typer.Option(help="A field to empty: spend-limit.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant. A repeatable option replaces the whole list."""
    names = [field.replace("-", "_") for field in clear or ()]
    cleared: dict[str, Any] = {field: [] if field in _LISTS else None for field in names}
    client = AdminClient(url, key, data_dir)
    _print_tenant(client.call("PATCH", _path(name), cleared | _fields(context)), as_json)


def list_tenants(
    search: Annotated[str | None, typer.Option(help="Part of a name.")] = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """List the tenants."""
    rows = list(AdminClient(url, key, data_dir).list_all("/tenants", search=search))
    columns = "name num_keys budget_used token_budget spent spend_limit budget_period"
    print_table(rows, columns, as_json)


def show(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a tenant."""
    print_fields(AdminClient(url, key, data_dir).call("GET", _path(name)), as_json)


def delete(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete a tenant that has no keys. Its usage stays."""
    AdminClient(url, key, data_dir).call("DELETE", _path(name))
    print_fields({"deleted": name}, as_json)


def _path(name: str) -> str:
    return f"/tenants/{path_segment(name)}"


def _fields(context: typer.Context) -> dict[str, Any]:
    """The tenant's fields that the command line gave."""
    fields = without_none(**{name: context.params[name] for name in (*_FIELDS.split(), *_LISTS)})
    return {name: value for name, value in fields.items() if value not in ([], ())}


def _print_tenant(tenant: dict[str, Any], as_json: bool) -> None:
    if tenant["webhook_secret"] and not as_json:
        print("The webhook's secret is shown only now.", file=sys.stderr)
    elif not as_json:
        del tenant["webhook_secret"]
    print_fields(tenant, as_json)
