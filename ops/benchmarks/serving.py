"""Starts a server for a benchmark, and runs `appliance bench` against it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

APPLIANCE = (sys.executable, "-m", "appliance")
API_KEY = "bench"
ADMIN_KEY = "bench-admin"


@contextmanager
def serving(
    *flags: str, env: dict[str, str] | None = None, data: str | None = None
) -> Iterator[tuple[str, str]]:
    """Runs `appliance serve`, and yields the URLs of the data port and the admin port."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = f"--port 0 --admin-port 0 --api-key {API_KEY} --admin-api-key {ADMIN_KEY}"
        command = [*APPLIANCE, "serve", *flags, "--data-dir", data or folder, *fixed.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
            try:
                assert server.stdout
                # The first two lines of the ready message each end with a URL.
                url = server.stdout.readline().split()[-1]
                admin_url = server.stdout.readline().split()[-1]
                yield url, admin_url
            finally:
                server.terminate()


def child_processes(module: str) -> list[psutil.Process]:
    """The processes of our servers that run a module. There must be at least one."""
    children = psutil.Process().children(recursive=True)
    found = [child for child in children if module in child.cmdline()]
    if not found:
        raise LookupError(f"no process runs {module}")
    return found


def tokens_per_second(url: str, flags: str) -> float:
    """One run of `appliance bench`, for the one workload that `flags` name."""
    with tempfile.NamedTemporaryFile() as output:
        fixed = f"--url {url} --api-key {API_KEY} --output {output.name} --repetitions 1"
        subprocess.run(
            [*APPLIANCE, "bench", *f"{fixed} {flags}".split()], check=True, capture_output=True
        )
        (runs,) = json.load(output)["workloads"].values()
        return float(runs[0]["tokens_per_s"])
