"""Starts a server for a benchmark."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

APPLIANCE = (sys.executable, "-m", "appliance")
API_KEY, ADMIN_KEY = "bench", "bench-admin"


@contextmanager
def serving(
    *flags: str, env: dict[str, str] | None = None, data: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yields the URLs of the data port and the admin port."""
    with tempfile.TemporaryDirectory() as folder:
        own = f"--port 0 --admin-port 0 --api-key {API_KEY} --admin-api-key {ADMIN_KEY}"
        command = [*APPLIANCE, "serve", *flags, "--data-dir", data or folder, *own.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
            try:
                assert server.stdout
                yield server.stdout.readline().split()[-1], server.stdout.readline().split()[-1]
            finally:
                server.terminate()


def tokens_per_second(url: str, flags: str) -> float:
    """One run of `appliance bench`, for the one workload that `flags` name."""
    with tempfile.NamedTemporaryFile() as output:
        own = f"--url {url} --api-key {API_KEY} --output {output.name} --repetitions 1"
        subprocess.run(
            [*APPLIANCE, "bench", *f"{own} {flags}".split()], check=True, capture_output=True
        )
        (runs,) = json.load(output)["workloads"].values()
        return float(runs[0]["tokens_per_s"])
