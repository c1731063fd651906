"""python ops/benchmarks/fleet.py MODEL POSTGRES_URL [SERVE FLAGS]

Two appliances on an empty database: the time from a change's reply on one until the other serves
it, and how far eight callers on each overrun a budget.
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
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from serving import ADMIN_KEY, serving

from appliance.cli.admin_client import AdminClient

ROUNDS, BUDGET, REQUEST_TOKENS = 20, 10_000, 20
model, database, *flags = sys.argv[1:]
delays: defaultdict[str, list[float]] = defaultdict(list)


def ask(url: str, key: str, **more: Any) -> tuple[int, bytes]:
    ids, params = [7] * (REQUEST_TOKENS - 1), {"max_new_tokens": 1}
    body = json.dumps({"input_ids": ids, "sampling_params": params, **more}).encode()
    headers = {"Content-Type": "application/json", "X-API-Key": key}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(f"{url}/generate", body, headers)
        ) as got:
            return got.status, got.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def watch(change: str, has_arrived: Callable[[], bool]) -> None:
    started = time.monotonic()
    while not has_arrived():
        time.sleep(0.02)
    delays[change].append(time.monotonic() - started)
    time.sleep(random.random() / 2)  # So that changes do not fall in step with the polls.


def one_round(name: str) -> None:
    key = admin.call("POST", "/keys", {"name": name})
    watch("new key", lambda: ask(there, key["secret"])[0] == 200)
    admin.call("DELETE", f"/keys/{key['id']}")
    watch("revoke", lambda: ask(there, key["secret"])[0] == 401)
    admin.call("POST", "/adapters", {"name": name, "source": str(next(shared.glob("qv*")))})
    watch("adapter", lambda: ask(there, ADMIN_KEY, lora_path=name)[0] == 200)
    started = time.monotonic()
    admin.call("POST", "/weight-versions", {"version": name, "model_path": model})
    delays["(the first one's own load)"].append(time.monotonic() - started)
    watch("weights", lambda: other.call("GET", "/status")["weight_version"] == name)


def overrun() -> str:
    key = admin.call("POST", "/keys", {"name": secrets.token_hex(4), "token_budget": BUDGET})
    time.sleep(2)

    def spend(url: str) -> int:
        spent = 0
        while b"insufficient_quota" not in (reply := ask(url, key["secret"]))[1]:
            spent += REQUEST_TOKENS * (reply[0] == 200)
        return spent

    started = time.monotonic()
    with ThreadPoolExecutor(16) as pool:
        total = sum(pool.map(spend, [here, there] * 8))
    rate = total / (time.monotonic() - started)
    return f"{total - BUDGET:,} tokens over {BUDGET:,}, at {rate:,.0f} a second"


with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
    (shared := Path(root, "shared")).mkdir()
    maker = Path(__file__).with_name("adapters.py")
    subprocess.run([sys.executable, maker, "make", model, shared, "1"], check=True)
    common = [model, "--database-url", database, "--shared-dir", str(shared), *flags]
    (here, first), (there, second) = (stack.enter_context(serving(*common)) for _ in range(2))
    admin, other = (AdminClient(url, ADMIN_KEY, None) for url in (first, second))
    for _ in range(ROUNDS):
        one_round(secrets.token_hex(4))
    for change, seconds in delays.items():
        print(f"{change}: median {median(seconds):.2f} s, most {max(seconds):.2f} s")
    for _ in range(3):
        print("budget:", overrun())
