"""The pause that a stream sees when the engine is killed.

python ops/benchmarks/recovery.py REPETITIONS MODEL [SERVE FLAGS]
"""

import json
import sys
import time
from itertools import pairwise
from statistics import median

import httpx
from serving import API_KEY, child_processes, serving

TOKENS = 100
KILLED_AT = 20  # The engine is killed after this many events.


def pause(http: httpx.Client) -> float:
    """The longest gap in seconds between two events of a stream whose engine is killed."""
    sampling = {"max_new_tokens": TOKENS, "ignore_eos": True}
    body = {"input_ids": [7] * 128, "sampling_params": sampling, "stream": True}
    (engine,) = child_processes("appliance.launch.engine_process")
    times = []
    num_tokens = 0
    with http.stream("POST", "/generate", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                times.append(time.monotonic())
                event = json.loads(line.removeprefix("data: "))
                num_tokens = event["meta_info"]["completion_tokens"]
                if len(times) == KILLED_AT:
                    engine.kill()
    assert num_tokens == TOKENS and not engine.is_running()
    return max(later - earlier for earlier, later in pairwise(times))


def main(repetitions: str, *flags: str) -> None:
    with (
        serving(*flags) as (url, _),
        httpx.Client(base_url=url, headers={"X-API-Key": API_KEY}, timeout=600) as http,
    ):
        pauses = [pause(http) for _ in range(int(repetitions))]
    print(f"{median(pauses):.1f} s ({min(pauses):.1f} to {max(pauses):.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
