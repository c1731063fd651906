"""The `appliance` command: its subcommands, and its entry point."""

import sys
from typing import Annotated

import typer

from appliance import __version__
from appliance.cli import (
    adapters,
    aliases,
    batches,
    bench,
    cache,
    chat,
    doctor,
    keys,
    maintenance,
    models,
    profiles,
    reports,
    serve,
    tenants,
    weights,
)
from appliance.cli.connection import CommandError
from appliance.cli.maintenance import RAW_ARGS
from appliance.config.errors import StartError


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference server with OpenAI's and SGLang's APIs."""


def create_app() -> typer.Typer:
    """Builds the Typer application with every subcommand."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    app.command(context_settings=RAW_ARGS, add_help_option=False)(serve.serve)
    app.command(context_settings=RAW_ARGS)(doctor.doctor)
    app.command(context_settings=RAW_ARGS)(doctor.check_parallel)
    for command in (
        chat.chat,
        bench.bench,
        reports.status,
        reports.nodes,
        reports.usage,
        reports.statement,
        reports.audit,
    ):
        app.command()(command)
    groups = {
        "keys": keys,
        "tenants": tenants,
        "models": models,
        "adapters": adapters,
        "aliases": aliases,
        "weights": weights,
        "batch": batches,
        "profiles": profiles,
        "cache": cache,
        "db": maintenance,
    }
    for name, group in groups.items():
        app.add_typer(group.commands(), name=name)
    return app


def main() -> None:
    """Runs the command line. An expected error ends it with one sentence."""
    try:
        create_app()(prog_name="appliance")
    except (StartError, CommandError) as error:
        sys.exit(f"appliance: {error}")
