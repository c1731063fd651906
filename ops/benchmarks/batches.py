"""What a batch costs: python batches.py memory MODEL, or python batches.py latency MODEL TOKENS"""

import json
import random
import sys
import tempfile
import time
from statistics import quantiles

import openai
import psutil

import appliance

LIVE_REQUESTS, MEAN_PAUSE_SECONDS = 30, 0.5


def prompt(tokens: int) -> list[int]:
    return random.choices(range(10, 300), k=tokens)


def submit(client: openai.OpenAI, rows: int, tokens: int, output: int, padding: int = 0) -> str:
    with tempfile.TemporaryFile() as file:
        for index in range(rows):
            body = {"prompt": prompt(tokens), "max_tokens": output, "user": "x" * padding}
            file.write(json.dumps({"custom_id": str(index), "body": body}).encode() + b"\n")
        file.seek(0)
        name = client.files.create(file=("rows.jsonl", file), purpose="batch").id
    batch = client.batches.create(
        input_file_id=name, endpoint="/v1/completions", completion_window="24h"
    )
    return batch.id


def client_of(runtime: appliance.Runtime) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{runtime.url}/v1", api_key=runtime.api_key)


def memory(model: str) -> None:
    """The sum of each process's peak, from the upload to the download. Rows have 4 kB each."""
    for rows in 5_000, 50_000:
        with appliance.Runtime(model, max_total_tokens=4096) as runtime:
            client, started = client_of(runtime), time.monotonic()
            name = submit(client, rows, 4, 1, padding=4000)
            while (batch := client.batches.retrieve(name)).status != "completed":
                time.sleep(0.5)
            lines = client.files.content(batch.output_file_id or "").content.count(b"\n")
            peaks = {}
            for child in psutil.Process(runtime.pid).children():
                with open(f"/proc/{child.pid}/status") as status:
                    (peak,) = (int(line.split()[1]) for line in status if "VmHWM" in line)
                peaks[child.cmdline()[-2]] = peak >> 10
            seconds = time.monotonic() - started
            print(f"{lines:,} rows in {seconds:.0f} s: {sum(peaks.values())} MiB, of which {peaks}")


def first_tokens(client: openai.OpenAI, tokens: int) -> list[float]:
    seconds = []
    for _ in range(LIVE_REQUESTS):
        time.sleep(random.expovariate(1 / MEAN_PAUSE_SECONDS))
        started = time.perf_counter()
        client.completions.create(model="default", prompt=prompt(tokens), max_tokens=1)
        seconds.append(time.perf_counter() - started)
    return seconds


def latency(model: str, tokens: str) -> None:
    """Live requests of one token at random times, alone and beside a batch, in turns."""
    with appliance.Runtime(model) as runtime:
        client, alone, beside, done = client_of(runtime), list[float](), list[float](), 0
        for _ in range(3):
            alone += first_tokens(client, int(tokens))
            name = submit(client, 2000, int(tokens), 16)
            time.sleep(2)
            beside += first_tokens(client, int(tokens))
            counts = client.batches.cancel(name).request_counts
            assert counts and counts.completed < counts.total
            done += counts.completed
            time.sleep(2)
    p95s = [1e3 * quantiles(seconds, n=20)[18] for seconds in (alone, beside)]
    print(f"p95 to the first token: {p95s[0]:.0f} ms alone, {p95s[1]:.0f} ms beside a batch")
    print(f"That is {p95s[1] / p95s[0]:.2f} times; the batches finished {done} rows meanwhile")


if sys.argv[1] == "memory":
    memory(sys.argv[2])
else:
    latency(*sys.argv[2:])
