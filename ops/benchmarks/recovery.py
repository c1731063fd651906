"""The pause that a stream sees when the engine is killed: `TURNS MODEL [FLAGS...]`."""

import json
import sys
import time
from itertools import pairwise
from statistics import median

import httpx
import psutil
from serving import API_KEY, serving

TOKENS, KILLED_AT = 100, 20


def pause(http: httpx.Client) -> float:
    sampling = {"max_new_tokens": TOKENS, "ignore_eos": True}
    body = {"input_ids": [7] * 128, "sampling_params": sampling, "stream": True}
    ours = psutil.Process().children(recursive=True)
    (engine,) = (child for child in ours if "appliance.launch.engine_process" in child.cmdline())
    times, count = [], 0
    with http.stream("POST", "/generate", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                times.append(time.monotonic())
                count = json.loads(line[6:])["meta_info"]["completion_tokens"]
                if len(times) == KILLED_AT:
                    engine.kill()
    assert count == TOKENS and not engine.is_running()
    return max(later - earlier for earlier, later in pairwise(times))


def main(turns: str, *flags: str) -> None:
    with (
        serving(*flags) as (url, _),
        httpx.Client(base_url=url, headers={"X-API-Key": API_KEY}, timeout=600) as http,
    ):
        pauses = [pause(http) for _ in range(int(turns))]
    print(f"{median(pauses):.1f} s ({min(pauses):.1f} to {max(pauses):.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
