"""The frontends' CPU time for each token that they stream, over W5.

python ops/benchmarks/frontend.py API MODEL [SERVE FLAGS]
"""

import sys

import psutil
from serving import child_processes, serving, tokens_per_second

from appliance.bench.workloads import WORKLOADS

W5 = WORKLOADS["W5"]
WARMUP_TOKENS = (W5.concurrency or 0) * 16
TOKENS = W5.requests * W5.output_tokens + WARMUP_TOKENS


def cpu_seconds(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(one.user + one.system for one in times)


def main(api: str, *flags: str) -> None:
    with serving(*flags) as (url, _):
        frontends = child_processes("appliance.launch.frontend_process")
        before = cpu_seconds(frontends)
        rate = tokens_per_second(url, f"--only W5 --api {api}")
        microseconds = 1e6 * (cpu_seconds(frontends) - before) / TOKENS
        print(f"{microseconds:.1f} µs a token, at {rate:,.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
