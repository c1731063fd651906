"""`appliance status`, `nodes`, `usage`, `statement` and `audit`."""

import sys
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

import typer

from appliance.access.amounts import plain
from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import DataDir
from appliance.cli.http_client import path_segment
from appliance.cli.output import AsJson, print_fields, print_table

Time = Annotated[str | None, typer.Option(help="A date, or an RFC 3339 time.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Filter = Annotated[str | None, typer.Option()]


def status(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """Show the appliance's state. Fails unless it is ready."""
    state = AdminClient(url, key, data_dir).call("GET", "/status")
    if not as_json:
        state["phases"] = [f"{phase['name']} {phase['seconds']:.1f} s" for phase in state["phases"]]
        state["processes"] = [_describe_process(process) for process in state["processes"]]
    print_fields(state, as_json)
    if state["state"] != "ready":
        raise typer.Exit(1)


def _describe_process(process: dict[str, Any]) -> str:
    of_model = f" of {process['model']}" if process.get("model") else ""
    return f"{process['role']} {process['pid']}{of_model} ({process['restarts']} restarts)"


def nodes(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """Show the appliances that share the database. Fails while one that is online is behind."""
    rows = list(AdminClient(url, key, data_dir).list_all("/nodes"))
    current = "keys_current", "adapters_current", "weights_current"
    columns = f"id online state model weight_version {' '.join(current)}"
    print_table(rows, f"{columns} adapters_error weights_error", as_json)
    for row in rows:
        if row["online"] and not all(row.get(field) for field in current):
            raise typer.Exit(1)


def usage(
    key_id: Filter = None,
    tenant: Filter = None,
    model: Filter = None,
    user: Filter = None,
    since: Time = None,
    until: Time = None,
    group_by: Annotated[
        str,
        typer.Option(help="Any of key_id, tenant, model, user; one of minute, hour, ... month."),
    ] = "key_id,model",
    csv: AsCsv = False,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show the tokens used, and their cost."""
    client = AdminClient(url, key, data_dir)
    query = {"key_id": key_id, "tenant": tenant, "model": model, "user": user}
    query |= {"since": since, "until": until}
    if csv:
        with client.stream("GET", "/usage", format="csv", group_by=group_by, **query) as chunks:
            sys.stdout.buffer.writelines(chunks)
        return
    rows = list(client.list_all("/usage", group_by=group_by, **query))
    columns = " ".join(rows[0]) if rows else "requests prompt_tokens completion_tokens"
    print_table(rows, columns, as_json)


def statement(
    month: Annotated[str | None, typer.Argument(help="YYYY-MM. Default: this one.")] = None,
    tenant: Filter = None,
    csv: AsCsv = False,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a month's usage and cost, by tenant, key and model."""
    client = AdminClient(url, key, data_dir)
    path = f"/statements/{path_segment(month or f'{datetime.now(UTC):%Y-%m}')}"
    if csv:
        with client.stream("GET", path, format="csv", tenant=tenant) as chunks:
            sys.stdout.buffer.writelines(chunks)
        return
    lines = list(client.list_all(path, tenant=tenant))
    summary = client.call("GET", path, tenant=tenant, limit=1)
    for name in summary["total"]:  # In a month that still runs, the server's has moved on.
        exact = sum(Decimal(line[name]) for line in lines)
        summary["total"][name] = plain(Decimal(exact)) if name == "cost" else int(exact)
    if as_json:
        print_fields(summary | {"data": lines, "next_cursor": None}, as_json)
        return
    total = summary["total"] | {"tenant_name": f"Total of {summary['month']}"}
    total["cost"] += f" {summary['currency']}"
    columns = "tenant_name key_name model requests prompt_tokens cached_tokens completion_tokens"
    print_table([*lines, total], f"{columns} cost", as_json)


def audit(
    actor: Filter = None,
    action: Filter = None,
    outcome: Filter = None,
    since: Time = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show the latest changes and refusals."""
    client = AdminClient(url, key, data_dir)
    rows = islice(
        client.list_all("/audit", actor=actor, action=action, outcome=outcome, since=since), limit
    )
    print_table(list(rows), "time actor actor_name action target outcome count detail", as_json)
