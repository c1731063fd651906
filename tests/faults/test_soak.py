"""Mixed requests at a steady rate, for `SOAK_MINUTES`: no 5xx, no growth, and an exact ledger."""

import asyncio
import os
import random
import re
import time
from collections import Counter
from statistics import median

import aiohttp
import psutil
import pytest

from tests.support.adapters import save_adapter
from tests.support.server import Server, bearer

pytestmark = [pytest.mark.long, pytest.mark.timeout(0)]
SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "1"))
RATE = 60  # Requests a second.
CALLERS = 48
WORDS = ["The", "quick", "dog", "é", "jumps", "over", "7", "\n"]
COUNTS = {
    "prompt_tokens": re.compile(r'"(?:prompt|input)_tokens": ?(\d+)'),
    "completion_tokens": re.compile(r'"(?:completion|output)_tokens": ?(\d+)'),
}


def random_call(rng):
    """A random request's kind, route and body."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    count = rng.randint(1, 8)
    model = {"model": rng.choice(["base", "base", "a0", "a1", "a2"])}
    chat = model | {"messages": [{"role": "user", "content": text}], "max_tokens": count}
    prompt = model | {"prompt": text, "max_tokens": count}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    schema = {"name": "reply", "schema": {"enum": [rng.randrange(20), "other"]}}
    form = {"response_format": {"type": "json_schema", "json_schema": schema}}
    native = {"text": text, "sampling_params": {"max_new_tokens": count}, "stream": True}
    calls = {
        "chat": ("/v1/chat/completions", chat),
        "chat stream": ("/v1/chat/completions", chat | stream),
        "schema": ("/v1/chat/completions", chat | form),
        "samples": ("/v1/completions", prompt | {"n": 2, "stop": "e"}),
        "logprobs": ("/v1/completions", prompt | {"logprobs": 2, "echo": True}),
        "native": ("/generate", native),
        "stored": ("/v1/responses", model | {"input": text, "max_output_tokens": 16}),
        "invalid": ("/v1/completions", prompt | {"temperature": -1}),
        "hang-up": ("/v1/completions", prompt | stream | {"max_tokens": 100, "ignore_eos": True}),
    }
    (kind,) = rng.choices([*calls], [4, 4, 2, 2, 2, 4, 1, 1, 1])
    return kind, *calls[kind]


def private_bytes(server):
    """The server's memory, without files' pages, which the system may drop and so hide a leak."""
    processes = psutil.Process(server.process.pid), *server.children().values()
    return sum(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes))


async def soak(server, keys, disconnecting_key):
    """Returns the statuses, the usage that each key was told, memory samples and the seconds."""
    statuses = Counter()
    reported = {key["id"]: Counter() for key in keys}
    memory = []
    rng = random.Random(0)
    numbers = iter(range(int(SECONDS * RATE)))
    started = time.monotonic()

    async def call(http):
        for number in numbers:
            await asyncio.sleep(started + number / RATE - time.monotonic())
            if not number % int(SECONDS * RATE / 60):
                memory.append(await asyncio.to_thread(private_bytes, server))
            kind, route, body = random_call(rng)
            key = disconnecting_key if kind == "hang-up" else rng.choice(keys)
            async with http.post(route, json=body, headers=bearer(key["secret"])) as reply:
                statuses[kind == "invalid", reply.status] += 1
                if kind != "hang-up" and reply.ok:
                    text = await reply.text()
                    used = {name: int(form.findall(text)[-1]) for name, form in COUNTS.items()}
                    reported[key["id"]].update(used, requests=1)

    async with aiohttp.ClientSession(server.url) as http:
        await asyncio.gather(*(call(http) for _ in range(CALLERS)))
    return statuses, reported, memory, time.monotonic() - started


def test_a_soak(tiny, tmp_path):
    flags = "--served-model-name", "base", "--import-root", tmp_path, "--max-total-tokens", 8192
    with Server(tiny, tmp_path, *flags, "--log-level-http", "warning") as server:
        for seed in range(3):
            source = save_adapter(tiny, tmp_path / f"a{seed}", seed)
            server.create("/adapters", name=f"a{seed}", source=str(source))
        disconnecting_key, *keys = [server.new_key() for _ in range(9)]
        statuses, reported, memory, seconds = asyncio.run(soak(server, keys, disconnecting_key))
        early, late = median(memory[10:15]), median(memory[-5:])
        totals = sum(reported.values(), Counter())
        print(f"{statuses.total():,} requests in {seconds:,.0f} s; {totals}")
        print(f"{early / 2**20:.0f} MiB after a fifth of them, {late / 2**20:.0f} at the end")

        assert set(statuses) == {(False, 200), (True, 400)} and "Traceback" not in server.log
        server.wait_until_idle()
        for key in keys:
            ledger = server.usage(key)
            assert {name: ledger[name] for name in reported[key["id"]]} == reported[key["id"]]
        assert late < 1.05 * early
