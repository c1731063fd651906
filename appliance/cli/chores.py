"""`appliance db`. The work is admin's, in a process of its own, since this package runs no SQL."""

import os
import subprocess
from pathlib import Path
from types import MappingProxyType
from typing import Any

import typer

from appliance.launch.python import python_command, python_environment

# For commands whose flags are settings, which `config.sources` reads with their other sources.
RAW_ARGS: Any = MappingProxyType({"allow_extra_args": True, "ignore_unknown_options": True})


def commands() -> typer.Typer:
    app = typer.Typer(
        help="Database chores. Each takes the flags of `serve`.", no_args_is_help=True
    )
    for command in upgrade, backup, restore:
        app.command(context_settings=RAW_ARGS)(command)
    return app


def upgrade(context: typer.Context) -> None:
    """Migrate the database, as `serve` does when it starts."""
    run_chore("upgrade", *context.args)


def backup(context: typer.Context, file: Path) -> None:
    """Save the database and the data folder's files in one zip. Works while serving."""
    run_chore("backup", *_file_first(file, context.args))


def restore(context: typer.Context, file: Path) -> None:
    """Replace the database and the data folder's files by a backup's. Works while serving."""
    run_chore("restore", *_file_first(file, context.args))


def chore_process(*args: str, capture: bool) -> subprocess.CompletedProcess[str]:
    command, environment = python_command("admin.chores", *args), python_environment(os.environ)
    return subprocess.run(command, env=environment, capture_output=capture, text=True, check=False)


def run_chore(*args: str) -> None:
    raise typer.Exit(chore_process(*args, capture=False).returncode)


def _file_first(first: Path, rest: list[str]) -> list[str]:
    """The parser does not know our flags, so it may have taken one of them for the file."""
    words = [str(first), *rest]
    return words[-1:] + words[:-1] if words[0].startswith("--") else words
