"""Prints the API's replies and the results of checks: for people, or as JSON for scripts."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from appliance.config.errors import StartError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def print_table(rows: list[dict[str, Any]], columns: str, as_json: bool) -> None:
    """Prints a list. `columns` names the table's fields, with spaces between; JSON has them all."""
    if as_json:
        print(json.dumps({"data": rows, "next_cursor": None}, indent=2))
        return
    names = columns.split()
    table = Table(*(name.replace("_", " ") for name in names), box=None)
    for row in rows:
        table.add_row(*(_cell(name, row.get(name)) for name in names))
    _print(table)


def print_fields(fields: Mapping[str, Any], as_json: bool) -> None:
    """Prints one object, with a line for each field, and for each field of a nested object."""
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    table = Table(box=None, show_header=False)
    for name, value in _flatten(fields):
        table.add_row(_plain_text(name.replace("_", " ")), _cell(name, value))
    _print(table)


def report_checks(checks: Mapping[str, Callable[[], str]], as_json: bool) -> None:
    """Prints what each check returns, or its `StartError`. Exits with 1 if any has failed."""
    results = []
    for name, check in checks.items():
        try:
            detail = check()
            ok = True
        except StartError as error:
            detail = str(error)
            ok = False
        results.append({"check": name, "ok": ok, "detail": detail})
        if not as_json:
            print(f"{'ok  ' if ok else 'FAIL'} {name}: {detail}", flush=True)
    if as_json:
        print(json.dumps(results, indent=2))
    if not all(result["ok"] for result in results):
        raise typer.Exit(1)


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{name}_")
        else:
            yield prefix + name, value


def _print(table: Table) -> None:
    Console(width=10_000).print(table)  # A cut id or secret is of no use; long lines may wrap.


def _cell(name: str, value: Any) -> Text:
    """Formats a field's value."""
    if value is None:
        return Text("-")
    if isinstance(value, list):
        return _plain_text(", ".join(map(str, value)))
    if name == "time" or name.endswith("_at"):
        return Text(f"{value[:19]}Z")  # To the second.
    is_count = type(value) is int and not name.endswith(("pid", "port"))
    return _plain_text(f"{value:,}" if is_count else str(value))


def _plain_text(text: str) -> Text:
    """Wraps users' text so that none of it is read as markup, or as a terminal's control code."""
    return Text(text if text.isprintable() else ascii(text))
