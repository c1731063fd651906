"""The front's CPU time for each token that it streams: `API MODEL [SERVE FLAGS]`, over W5."""

import sys

import psutil
from serving import serving, tokens_per_second

from appliance.bench.workloads import WORKLOADS

W5 = WORKLOADS["W5"]
TOKENS = W5.requests * W5.output_tokens + (W5.concurrency or 0) * 16  # With the warm-up's.


def frontend_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    frontends = [child for child in children if "front_role" in " ".join(child.cmdline())]
    return sum(sum(frontend.cpu_times()[:2]) for frontend in frontends)


if __name__ == "__main__":
    with serving(*sys.argv[2:]) as (url, _):
        before = frontend_seconds()
        rate = tokens_per_second(url, f"--only W5 --api {sys.argv[1]}")
        print(
            f"{(frontend_seconds() - before) / TOKENS * 1e6:.1f} µs a token, "
            f"at {rate:,.0f} a second"
        )
