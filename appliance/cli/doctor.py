"""`appliance doctor` and `check-parallel`: the commands that check a machine before it serves."""

import sys
from collections.abc import Callable

import typer

from appliance.cli.maintenance import maintenance_process
from appliance.cli.output import report_checks
from appliance.cli.serve import read_launch_line
from appliance.config.errors import StartError


def doctor(context: typer.Context) -> None:
    """Check this host, and say how to fix each problem. Takes `serve`'s flags, and --json."""
    as_json = "--json" in context.args
    args = [word for word in context.args if word != "--json"]
    settings, notes = read_launch_line(args)
    for note in notes:
        print(note, file=sys.stderr)
    from appliance.cli import checks  # It imports torch, which takes seconds.

    def database() -> str:
        process = maintenance_process("check", *args, capture=True)
        if process.returncode:
            raise StartError(process.stderr.strip().splitlines()[-1].removeprefix("appliance: "))
        return process.stdout.strip()

    all_checks: dict[str, Callable[[], str]] = {
        "driver": lambda: checks.driver(settings),
        "gpu": lambda: checks.gpu(settings),
        "kernels": lambda: checks.kernels(settings),
        "shared memory": checks.shared_memory,
        "disk": lambda: checks.disk(settings),
        "database": database,
        "model": lambda: checks.model(settings),
    }
    report_checks(all_checks, as_json)


def check_parallel(context: typer.Context) -> None:
    """Compare a model on two GPUs with one GPU. Takes `serve`'s model flags, and --json."""
    from appliance.cli.check_parallel import compare_with_one_rank  # It imports an HTTP client.

    compare_with_one_rank(context.args)
