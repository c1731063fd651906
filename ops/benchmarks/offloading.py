"""The TTFT with KV offloading, by whether the prefix is on the device, the host or the disk.

python ops/benchmarks/offloading.py PREFIX_TOKENS MODEL [SERVE FLAGS]
"""

import random
import sys
import time
from statistics import median

import httpx
from serving import ADMIN_KEY, serving

REPETITIONS = 7
# In this order: where the prefix comes from, and the faster tiers that are flushed for that.
FLUSHED_TIERS = {"computed": [], "device": [], "host": ["device"], "disk": ["device", "host"]}


def main(tokens: str, *flags: str) -> None:
    prefix_tokens = int(tokens)
    offloading = "--enable-hierarchical-cache", "--hicache-storage-backend", "file"
    policy = "--hicache-storage-prefetch-policy", "wait_complete"  # Even where computing is faster.
    size = "--max-total-tokens", str(4 * prefix_tokens)
    times: dict[str, list[float]] = {source: [] for source in FLUSHED_TIERS}
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with (
        serving(*flags, *offloading, *policy, *size) as (url, admin_url),
        httpx.Client(headers=headers, timeout=600) as http,
    ):

        def flush(**fields: object) -> None:
            http.post(f"{admin_url}/admin/v1/cache-flushes", json=fields).raise_for_status()

        for _ in range(REPETITIONS):
            ids = random.choices(range(10, 300), k=prefix_tokens + 1)
            body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
            for source, tiers in FLUSHED_TIERS.items():
                # A flush of the disk, even for an idle tenant, waits for what is being written.
                flush(tiers=["disk"], tenant="anonymous")
                if tiers:
                    flush(tiers=tiers)
                started = time.perf_counter()
                reply = http.post(f"{url}/generate", json=body).json()
                times[source].append(1e3 * (time.perf_counter() - started))
                expected = 0 if source == "computed" else prefix_tokens
                assert reply["meta_info"]["cached_tokens"] == expected
    for source, runs in times.items():
        gain = median(times["computed"]) / median(runs)
        print(f"{source}: {median(runs):.1f} ms ({min(runs):.1f} to {max(runs):.1f}), {gain:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
