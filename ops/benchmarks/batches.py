"""The cost of a batch job: the memory that it takes, and the latency that it adds.

python ops/benchmarks/batches.py memory MODEL
python ops/benchmarks/batches.py latency MODEL PROMPT_TOKENS
"""

import json
import random
import sys
import tempfile
import time
from statistics import quantiles

import openai
import psutil

import appliance

LIVE_REQUESTS = 30
MEAN_PAUSE_SECONDS = 0.5


def prompt(tokens: int) -> list[int]:
    return random.choices(range(10, 300), k=tokens)


def submit(client: openai.OpenAI, rows: int, tokens: int, output: int, padding: int = 0) -> str:
    """Starts a batch of random prompts, and returns its id."""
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


def peak_mebibytes(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:
        (line,) = (line for line in status if line.startswith("VmHWM"))
    return int(line.split()[1]) >> 10


def memory(model: str) -> None:
    """Prints the sum of the processes' peak memory, from the upload to the download."""
    for rows in 5_000, 50_000:
        with appliance.Runtime(model, max_total_tokens=4096) as runtime:
            client = client_of(runtime)
            started = time.monotonic()
            name = submit(client, rows, tokens=4, output=1, padding=4000)  # Rows of 4 kB.
            while (batch := client.batches.retrieve(name)).status != "completed":
                time.sleep(0.5)
            lines = client.files.content(batch.output_file_id or "").content.count(b"\n")
            peaks = {}
            for child in psutil.Process(runtime.pid).children():
                module = child.cmdline()[-2]
                peaks[module] = peak_mebibytes(child.pid)
            seconds = time.monotonic() - started
            print(f"{lines:,} rows in {seconds:.0f} s: {sum(peaks.values())} MiB, of which {peaks}")


def times_to_first_token(client: openai.OpenAI, tokens: int) -> list[float]:
    seconds = []
    for _ in range(LIVE_REQUESTS):
        time.sleep(random.expovariate(1 / MEAN_PAUSE_SECONDS))
        started = time.perf_counter()
        client.completions.create(model="default", prompt=prompt(tokens), max_tokens=1)
        seconds.append(time.perf_counter() - started)
    return seconds


def latency(model: str, tokens: str) -> None:
    """Prints the TTFT of live requests at random times, alternately alone and beside a batch."""
    with appliance.Runtime(model) as runtime:
        client = client_of(runtime)
        alone: list[float] = []
        beside: list[float] = []
        done = 0
        for _ in range(3):
            alone += times_to_first_token(client, int(tokens))
            name = submit(client, rows=2000, tokens=int(tokens), output=16)
            time.sleep(2)
            beside += times_to_first_token(client, int(tokens))
            counts = client.batches.cancel(name).request_counts
            assert counts and counts.completed < counts.total
            done += counts.completed
            time.sleep(2)
    alone_ms, beside_ms = (1e3 * quantiles(seconds, n=20)[-1] for seconds in (alone, beside))
    print(f"p95 to the first token: {alone_ms:.0f} ms alone, {beside_ms:.0f} ms beside a batch")
    print(f"That is {beside_ms / alone_ms:.2f} times; the batches finished {done} rows meanwhile")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["memory", model]:
            memory(model)
        case ["latency", model, tokens]:
            latency(model, tokens)
        case _:
            sys.exit(__doc__)
