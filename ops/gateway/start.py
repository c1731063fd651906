"""Runs the smg gateway in front of appliances, so that clients' own keys reach them.

Left to itself, smg asks a worker for its model, which needs a key; and a key that it is given
either shuts all others out or lets in clients that have none. So it gets no key, and is told the
model's names. Its worker API is closed by a secret that only this container knows.
"""

import argparse
import json
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from typing import Any

_CHECK_SECONDS = 1
_REPEAT_SECONDS = 30  # smg lists a worker only once it has reached it.


def main() -> int:
    parser = argparse.ArgumentParser(epilog="Other flags go to `smg launch`.", allow_abbrev=False)
    parser.add_argument("--port", required=True)
    parser.add_argument("--worker", action="append", required=True, help="An appliance's URL.")
    parser.add_argument("--model", action="append", required=True, help="Names that clients use.")
    options, rest = parser.parse_known_args()
    secret = secrets.token_hex(24)
    fixed = ["--port", options.port, "--control-plane-api-keys", f"start:start:admin:{secret}"]
    gateway = subprocess.Popen([sys.executable, "-m", "smg", "launch", *fixed, *rest])
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: gateway.terminate())

    names = dict.fromkeys(name for given in options.model for name in given.split(",") if name)
    # smg keeps one model for each URL. These differ, and all lead to the same server.
    model_by_url = {
        f"{url}/{number}/.." if number else url: name
        for url in options.worker
        for number, name in enumerate(names)
    }
    retry_at = dict.fromkeys(model_by_url, 0.0)
    while gateway.poll() is None:
        with suppress(OSError):  # It is not listening yet.
            known = {worker["url"] for worker in _call(options.port, secret)["workers"]}
            for url in retry_at:
                if url not in known and retry_at[url] < time.monotonic():
                    retry_at[url] = time.monotonic() + _REPEAT_SECONDS
                    models = [{"id": model_by_url[url]}]
                    worker = {"url": url, "runtime_type": "sglang", "models": models}
                    _call(options.port, secret, worker)
        time.sleep(_CHECK_SECONDS)
    return gateway.returncode


def _call(port: str, secret: str, worker: dict[str, Any] | None = None) -> Any:
    """Registers a worker with smg, or without one, lists the workers."""
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/workers",
        json.dumps(worker).encode() if worker else None,
        {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=5) as reply:
        return json.load(reply)


if __name__ == "__main__":
    sys.exit(main())
