"""`appliance db`: database maintenance.

The work is done by admin's code, in a subprocess, since this package runs no SQL.
"""

import os
import subprocess
from types import MappingProxyType
from typing import Annotated, Any

import typer

from appliance.launch.python import python_command, python_environment

# For commands whose flags are settings, which `config.sources` reads with their other sources.
RAW_ARGS: Any = MappingProxyType({"allow_extra_args": True, "ignore_unknown_options": True})
# Typer does not know those flags, so it cannot tell which word is the file.
FileAndFlags = Annotated[
    list[str], typer.Argument(metavar="FILE", help="The zip, and any flags of `serve`.")
]


def commands() -> typer.Typer:
    app = typer.Typer(
        help="Database maintenance. Each takes the flags of `serve`.", no_args_is_help=True
    )
    for command in upgrade, backup, restore:
        app.command(context_settings=RAW_ARGS)(command)
    return app


def upgrade(context: typer.Context) -> None:
    """Migrate the database, as `serve` does when it starts."""
    run_maintenance("upgrade", *context.args)


def backup(args: FileAndFlags) -> None:
    """Save the database and the data folder's files in one zip. Works while serving."""
    run_maintenance("backup", *args)


def restore(args: FileAndFlags) -> None:
    """Replace the database and the data folder's files by a backup's. Works while serving."""
    run_maintenance("restore", *args)


def maintenance_process(*args: str, capture: bool) -> subprocess.CompletedProcess[str]:
    """Runs a maintenance command in a subprocess, and waits for it."""
    return subprocess.run(
        python_command("admin.db.maintenance", *args),
        env=python_environment(os.environ),
        capture_output=capture,
        text=True,
        check=False,
    )


def run_maintenance(*args: str) -> None:
    """Runs a maintenance command, and exits with its status."""
    raise typer.Exit(maintenance_process(*args, capture=False).returncode)
