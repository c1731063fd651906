"""The TTFT with KV offloading, by whether the prefix is on the device, the host or the disk.

The disk's files are read from the operating system's page cache, and then from the disk itself.
For comparison, threads that do nothing else read the same files from the disk.

python ops/benchmarks/offloading.py PREFIX_TOKENS MODEL [SERVE FLAGS]
"""

import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
from serving import ADMIN_KEY, serving

REPETITIONS = 7
# In this order: where the prefix comes from, and the faster tiers that are flushed for that.
FLUSHED_TIERS = {
    "computed": [],
    "device": [],
    "host": ["device"],
    "page cache": ["device", "host"],
    "disk": ["device", "host"],
}
READING_THREADS = 8


def uncached_files(folder: str) -> list[Path]:
    """Drops a folder's files from the page cache, and returns them."""
    os.sync()
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return paths


def plain_read_milliseconds(folder: str) -> float:
    paths = uncached_files(folder)
    started = time.perf_counter()
    with ThreadPoolExecutor(READING_THREADS) as threads:
        list(threads.map(lambda path: len(path.read_bytes()), paths))
    return 1e3 * (time.perf_counter() - started)


def main(tokens: str, *flags: str) -> None:
    prefix_tokens = int(tokens)
    offloading = "--enable-hierarchical-cache", "--hicache-storage-backend", "file"
    policy = "--hicache-storage-prefetch-policy", "wait_complete"  # Even where computing is faster.
    size = "--max-total-tokens", str(4 * prefix_tokens)
    times: dict[str, list[float]] = {source: [] for source in FLUSHED_TIERS}
    plain_reads = []
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(*flags, *offloading, *policy, *size, "--hicache-storage-dir", folder) as urls,
        httpx.Client(headers=headers, timeout=600) as http,
    ):
        url, admin_url = urls

        def flush(**fields: object) -> None:
            http.post(f"{admin_url}/admin/v1/cache-flushes", json=fields).raise_for_status()

        for _ in range(REPETITIONS):
            flush(tiers=["disk"])
            ids = random.choices(range(10, 300), k=prefix_tokens + 1)
            body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
            for source, tiers in FLUSHED_TIERS.items():
                # A flush of the disk, even for an idle tenant, waits for what is being written.
                flush(tiers=["disk"], tenant="anonymous")
                if tiers:
                    flush(tiers=tiers)
                if source == "disk":
                    uncached_files(folder)
                started = time.perf_counter()
                reply = http.post(f"{url}/generate", json=body).json()
                times[source].append(1e3 * (time.perf_counter() - started))
                expected = 0 if source == "computed" else prefix_tokens
                assert reply["meta_info"]["cached_tokens"] == expected
            plain_reads.append(plain_read_milliseconds(folder))
    times["reading the disk's files alone"] = plain_reads
    for source, runs in times.items():
        gain = median(times["computed"]) / median(runs)
        print(f"{source}: {median(runs):.1f} ms ({min(runs):.1f} to {max(runs):.1f}), {gain:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
