"""How fast a change spreads through a fleet of two appliances, and how far a budget is overrun.

A change is timed from its reply on one appliance until the other serves it. The budget is spent
by eight clients on each. The database must be empty.

python ops/benchmarks/fleet.py MODEL POSTGRES_URL [SERVE FLAGS]
"""

import json
import random
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from serving import ADMIN_KEY, serving

from appliance.cli.admin_client import AdminClient

ROUNDS = 20
BUDGET = 10_000
REQUEST_TOKENS = 20
CLIENTS_EACH = 8


class Reply(NamedTuple):
    """An HTTP response of any status."""

    status: int
    body: bytes


class Node:
    """A client of one appliance's two ports."""

    def __init__(self, url: str, admin_url: str) -> None:
        self._url = url
        self.admin = AdminClient(admin_url, ADMIN_KEY, None)

    def generate(self, key: str, **fields: Any) -> Reply:
        """Sends a request that costs `REQUEST_TOKENS`."""
        body = {"input_ids": [7] * (REQUEST_TOKENS - 1), "sampling_params": {"max_new_tokens": 1}}
        request = urllib.request.Request(
            f"{self._url}/generate",
            data=json.dumps(body | fields).encode(),
            headers={"Content-Type": "application/json", "X-API-Key": key},
        )
        try:
            with urllib.request.urlopen(request) as response:
                return Reply(response.status, response.read())
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.read())


def seconds_until(has_arrived: Callable[[], bool]) -> float:
    started = time.monotonic()
    while not has_arrived():
        time.sleep(0.02)
    seconds = time.monotonic() - started
    time.sleep(random.random() / 2)  # So that changes do not fall in step with the polls.
    return seconds


def time_changes(first: Node, second: Node, model: str, adapter: Path) -> dict[str, float]:
    """Makes one change of each kind on `first`, and returns the seconds until `second` has it."""
    name = secrets.token_hex(4)
    delays = {}
    key = first.admin.call("POST", "/keys", {"name": name})
    delays["new key"] = seconds_until(lambda: second.generate(key["secret"]).status == 200)
    first.admin.call("DELETE", f"/keys/{key['id']}")
    delays["revoke"] = seconds_until(lambda: second.generate(key["secret"]).status == 401)
    first.admin.call("POST", "/adapters", {"name": name, "source": str(adapter)})
    delays["adapter"] = seconds_until(
        lambda: second.generate(ADMIN_KEY, lora_path=name).status == 200
    )
    started = time.monotonic()
    first.admin.call("POST", "/weight-versions", {"version": name, "model_path": model})
    delays["(the first one's own load)"] = time.monotonic() - started
    delays["weights"] = seconds_until(
        lambda: second.admin.call("GET", "/status")["weight_version"] == name
    )
    return delays


def overrun_budget(first: Node, second: Node) -> str:
    key = first.admin.call("POST", "/keys", {"name": secrets.token_hex(4), "token_budget": BUDGET})
    time.sleep(2)

    def spend(node: Node) -> int:
        spent = 0
        while True:
            reply = node.generate(key["secret"])
            if b"insufficient_quota" in reply.body:
                return spent
            if reply.status == 200:
                spent += REQUEST_TOKENS

    started = time.monotonic()
    with ThreadPoolExecutor(2 * CLIENTS_EACH) as pool:
        total = sum(pool.map(spend, [first, second] * CLIENTS_EACH))
    rate = total / (time.monotonic() - started)
    return f"{total - BUDGET:,} tokens over {BUDGET:,}, at {rate:,.0f} a second"


def main(model: str, database_url: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as shared:
        script = Path(__file__).with_name("adapters.py")
        subprocess.run([sys.executable, script, "make", model, shared, "1"], check=True)
        common = [model, "--database-url", database_url, "--shared-dir", shared, *flags]
        with serving(*common) as first_urls, serving(*common) as second_urls:
            first = Node(*first_urls)
            second = Node(*second_urls)
            delays: defaultdict[str, list[float]] = defaultdict(list)
            for _ in range(ROUNDS):
                for change, delay in time_changes(
                    first, second, model, Path(shared, "qv0")
                ).items():
                    delays[change].append(delay)
            for change, seconds in delays.items():
                print(f"{change}: median {median(seconds):.2f} s, maximum {max(seconds):.2f} s")
            for _ in range(3):
                print("budget:", overrun_budget(first, second))


if __name__ == "__main__":
    main(*sys.argv[1:])
