"""The throughput that metrics, logs and full tracing cost.

Metrics have no switch, so the baseline is a server whose recording methods do nothing. The other
traces every request to a collector, and is scraped every second. The two alternate.

python ops/benchmarks/telemetry.py "BENCH FLAGS" SERVE_FLAGS...
"""

import contextlib
import os
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import grpc
from serving import ADMIN_KEY, serving, tokens_per_second

REPETITIONS = 6
# Run as sitecustomize.py in the baseline's processes.
SILENCE = """
from appliance.engine.monitor import Monitor
from appliance.engine.step_log import StepLog
from appliance.frontend.generation.observer import GenerationObserver
from appliance.web.exchange import Exchange
for owner, names in (
    (Monitor, "after_plan after_commit"),
    (StepLog, "after_commit"),
    (GenerationObserver, "on_token_gaps on_first_token on_settled on_reply_end"),
    (Exchange, "on_route_matched close"),
):
    for name in names.split():
        if not hasattr(owner, name):  # Python would only print any other exception.
            raise SystemExit(f"{owner.__name__} has no method {name}")
        setattr(owner, name, lambda *args: None)
"""


def scrape(admin_url: str) -> None:
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    request = urllib.request.Request(f"{admin_url}/metrics", headers=headers)
    with contextlib.suppress(OSError):  # Until the server stops.
        while urllib.request.urlopen(request).read():
            time.sleep(1)


def main(workload: str, *flags: str) -> None:
    received: list[int] = []

    def export(request: bytes, context: object) -> bytes:
        received.append(len(request))
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    collector = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, handlers)]
    )
    endpoint = f"127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SILENCE)
        path = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
        with (
            serving(*flags, env=os.environ | {"PYTHONPATH": path}) as (silent, _),
            serving(*flags, "--otlp-traces-endpoint", endpoint) as (observed, admin_url),
        ):
            threading.Thread(target=scrape, args=[admin_url], daemon=True).start()
            rates: dict[str, list[float]] = {"silent": [], "observed": []}
            for _ in range(REPETITIONS):
                rates["silent"].append(tokens_per_second(silent, workload))
                rates["observed"].append(tokens_per_second(observed, workload))
            for name, runs in rates.items():
                print(
                    f"{name}: {median(runs):,.0f} tokens/s ({min(runs):,.0f} to {max(runs):,.0f})"
                )
            print(f"the collector got {sum(received):,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
