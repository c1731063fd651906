"""The time to a first token, by where the prefix is: `TOKENS MODEL [FLAGS...]`."""

import random
import sys
import time
from statistics import median

import httpx
from serving import ADMIN_KEY, serving

TURNS = 7
ABOVE = {"computed": None, "device": [], "host": ["device"], "disk": ["device", "host"]}


def main(tokens: str, *flags: str) -> None:
    tiers = "--enable-hierarchical-cache", "--hicache-storage-backend", "file"
    size = "--max-total-tokens", str(4 * int(tokens))
    times: dict[str, list[float]] = {place: [] for place in ABOVE}
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with (
        serving(*flags, *tiers, *size) as (url, admin),
        httpx.Client(headers=headers, timeout=600) as http,
    ):
        for _ in range(TURNS):
            ids = random.choices(range(10, 300), k=int(tokens) + 1)
            body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
            for place, flushed in ABOVE.items():
                # A flush of the disk, even for an idle tenant, waits for what is being written.
                flushes: list[object] = [{"tiers": ["disk"], "tenant": "anonymous"}]
                for flush in [*flushes, {"tiers": flushed}] if flushed else flushes:
                    http.post(f"{admin}/admin/v1/cache-flushes", json=flush).raise_for_status()
                started = time.perf_counter()
                reply = http.post(f"{url}/generate", json=body).json()
                times[place].append(1e3 * (time.perf_counter() - started))
                assert reply["meta_info"]["cached_tokens"] == (
                    0 if flushed is None else int(tokens)
                )
    for place, own in times.items():
        gain = median(times["computed"]) / median(own)
        print(f"{place}: {median(own):.1f} ms ({min(own):.1f} to {max(own):.1f}), {gain:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
