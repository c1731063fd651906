"""`appliance status`, `nodes`, `usage` and `audit`."""

import sys
from itertools import islice
from typing import Annotated

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl, AsJson, show_one, show_rows
from appliance.cli.connection import DataDir

Time = Annotated[str | None, typer.Option(help="A date, or an RFC 3339 time.")]
Filter = Annotated[str | None, typer.Option()]


def status(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """Show the appliance's state. Fails unless it is ready."""
    state = AdminClient(url, key, data_dir).call("GET", "/status")
    if not as_json:
        state["phases"] = [f"{phase['name']} {phase['seconds']:.1f} s" for phase in state["phases"]]
        state["processes"] = [
            f"{p['role']} {p['pid']} ({p['restarts']} restarts)" for p in state["processes"]
        ]
    show_one(state, as_json)
    raise typer.Exit(state["state"] != "ready")


def nodes(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """Show the appliances that share the database. Fails while one that is online is behind."""
    rows = list(AdminClient(url, key, data_dir).pages("/nodes"))
    current = "keys_current", "adapters_current", "weights_current"
    columns = f"id online state model weight_version {' '.join(current)}"
    show_rows(rows, f"{columns} adapters_error weights_error", as_json)
    raise typer.Exit(any(row["online"] and not all(map(row.get, current)) for row in rows))


def usage(
    key_id: Filter = None,
    tenant: Filter = None,
    model: Filter = None,
    since: Time = None,
    until: Time = None,
    group_by: Annotated[
        str,
        typer.Option(help="Any of key_id, tenant, model; one of minute, hour, day, week, month."),
    ] = "key_id,model",
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show the tokens used."""
    client = AdminClient(url, key, data_dir)
    query = {"key_id": key_id, "tenant": tenant, "model": model, "since": since, "until": until}
    if csv:
        with client.download("/usage", format="csv", group_by=group_by, **query) as chunks:
            sys.stdout.buffer.writelines(chunks)
        return
    rows = list(client.pages("/usage", group_by=group_by, **query))
    show_rows(
        rows, " ".join(rows[0]) if rows else "requests prompt_tokens completion_tokens", as_json
    )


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
        client.pages("/audit", actor=actor, action=action, outcome=outcome, since=since), limit
    )
    show_rows(list(rows), "time actor actor_name action target outcome count detail", as_json)
