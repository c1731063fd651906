"""`appliance doctor`: checks that this host can serve."""

import json
import sys
from collections.abc import Callable

import typer

from appliance.cli.maintenance import maintenance_process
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
    results = []
    for name, check in all_checks.items():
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
