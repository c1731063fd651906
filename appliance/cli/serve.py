"""`appliance serve`: starts the server."""

import logging
import os
import textwrap
from collections.abc import Sequence

import typer

from appliance.cli.reference import SOURCES, describe_settings
from appliance.config.settings import Settings
from appliance.config.sources import read_settings
from appliance.telemetry.logs import configure_logs

log = logging.getLogger(__name__)


def serve(context: typer.Context) -> None:
    """Start the server."""
    if {"--help", "-h"} & set(context.args):
        print(f"Usage: appliance serve [MODEL] [FLAGS]\n\n{SOURCES}")
        for name, description in describe_settings():
            print(f"  {name}\n{textwrap.indent(textwrap.fill(description, 90), ' ' * 6)}")
        return
    run_server(*read_launch_line(context.args))


def read_launch_line(args: Sequence[str]) -> tuple[Settings, list[str]]:
    """The settings and notes. A parser's unknown name is refused along with the other faults."""
    from appliance.frontend.startup import text_config  # It takes seconds to import.

    checks = text_config.check_tool_call_parser, text_config.check_reasoning_parser
    return read_settings(args, os.environ, checks)


def run_server(settings: Settings, notes: list[str]) -> None:
    """Logs the notes about the settings, and runs the supervisor until it stops."""
    configure_logs("serve", settings.telemetry())
    for note in notes:
        log.warning("%s", note)
    from appliance.launch import supervisor

    supervisor.serve(settings)
