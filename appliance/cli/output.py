"""Prints the API's replies: as tables for people, or as JSON for scripts."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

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
    """Prints one object, with a line for each field."""
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    table = Table(box=None, show_header=False)
    for name, value in fields.items():
        table.add_row(name.replace("_", " "), _cell(name, value))
    _print(table)


def _print(table: Table) -> None:
    Console(width=10_000).print(table)  # A cut id or secret is of no use; long lines may wrap.


def _cell(name: str, value: Any) -> Text:
    """A field's value as `Text`, so that no name is read as markup."""
    if value is None:
        return Text("-")
    if isinstance(value, list):
        return Text(", ".join(map(str, value)))
    if name == "time" or name.endswith("_at"):
        return Text(f"{value[:19]}Z")  # To the second.
    text = f"{value:,}" if type(value) is int and name != "pid" else str(value)
    return Text(text if text.isprintable() else ascii(text))
