"""`appliance doctor`"""

import json
import os
import sys
from collections.abc import Callable

import typer

from appliance.cli.maintenance import chore_process
from appliance.config.errors import StartError
from appliance.config.sources import read_settings


def doctor(context: typer.Context) -> None:
    """Check this host, and name the mend for each fault. Takes the flags of `serve`, and --json."""
    args = [word for word in context.args if word != "--json"]
    settings, notes = read_settings(args, os.environ)
    for note in notes:
        print(note, file=sys.stderr)
    from appliance.cli import checks

    def database() -> str:
        done = chore_process("check", *args, capture=True)
        if done.returncode:
            raise StartError(done.stderr.strip().splitlines()[-1].removeprefix("appliance: "))
        return done.stdout.strip()

    probes: dict[str, Callable[[], str]] = {
        "driver": lambda: checks.driver(settings),
        "gpu": lambda: checks.gpu(settings),
        "kernels": lambda: checks.kernels(settings),
        "shared memory": checks.shared_memory,
        "disk": lambda: checks.disk(settings),
        "database": database,
        "model": lambda: checks.model(settings),
    }
    results = []
    for name, probe in probes.items():
        try:
            ok, detail = True, probe()
        except StartError as error:
            ok, detail = False, str(error)
        results.append({"check": name, "ok": ok, "detail": detail})
        if "--json" not in context.args:
            print(f"{'ok  ' if ok else 'FAIL'} {name}: {detail}", flush=True)
    if "--json" in context.args:
        print(json.dumps(results, indent=2))
    raise typer.Exit(not all(result["ok"] for result in results))
