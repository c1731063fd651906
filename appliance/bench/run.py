"""Runs workloads against a server, which it can also start and time."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median, quantiles
from time import perf_counter, process_time
from typing import Any, TypedDict

import aiohttp

from appliance.bench.client import Api, BenchError, Target, Timing, timed_request
from appliance.bench.workloads import Workload

_START_SECONDS = 600


class Results(TypedDict):
    start_s: float | None
    kv_pool_tokens: int | None
    workloads: dict[str, list[dict[str, float]]]


async def measure(
    target: Target, workloads: Mapping[str, Workload], repetitions: int, command: list[str]
) -> Results:
    results = Results(start_s=None, kv_pool_tokens=None, workloads={})
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(sock_read=_START_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector, headers=target.headers, timeout=timeout
    ) as http:
        started = perf_counter()
        with _launched(command) as server:
            await _first_reply(http, target, server)
            results["start_s"] = round(perf_counter() - started, 2) if server else None
            try:
                info = await _get(http, f"{target.url}/server_info")
                results["kv_pool_tokens"] = info.get("max_total_num_tokens")
                for name, workload in workloads.items() if repetitions else ():
                    at_once = min(workload.concurrency or workload.requests, workload.requests)
                    warm_up = replace(
                        workload, requests=at_once, output_tokens=min(workload.output_tokens, 16)
                    )
                    await _run(http, target, warm_up)
                    runs = [await _run(http, target, workload) for _ in range(repetitions)]
                    results["workloads"][name] = runs
                    print(f"{name} done", file=sys.stderr)
            except aiohttp.ClientError as error:
                raise BenchError(f"lost {target.url}: {error}") from None
    return results


@contextlib.contextmanager
def _launched(command: list[str]) -> Iterator[subprocess.Popen[bytes] | None]:
    if not command:
        yield None
        return
    try:
        server = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
    except OSError as error:
        raise BenchError(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        yield server
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


async def _first_reply(
    http: aiohttp.ClientSession, target: Target, server: subprocess.Popen[bytes] | None
) -> None:
    deadline = perf_counter() + _START_SECONDS
    while True:
        try:
            if target.api is not Api.GENERATE and not target.model:
                cards = (await _get(http, f"{target.url}/v1/models")).get("data")
                target.model = cards[0]["id"] if cards else None
            await timed_request(http, target, target.body(target.random_prompt(16), 1), 1)
        except (aiohttp.ClientError, BenchError) as error:
            starting = not isinstance(error, BenchError) or (error.status or 0) >= 500
            if not (server and starting) or server.poll() is not None or perf_counter() > deadline:
                raise BenchError(f"no reply from {target.url}: {error}") from None
            await asyncio.sleep(0.1)
        else:
            return


async def _get(http: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    async with http.get(url) as reply:
        return await reply.json() if reply.ok else {}


async def _run(http: aiohttp.ClientSession, target: Target, workload: Workload) -> dict[str, float]:
    prefix = target.random_prompt(workload.shared_prefix)

    def fresh_body(new_tokens: int, index: int = 0) -> bytes:
        prompt = prefix + target.random_prompt(workload.input_tokens)
        return target.body(prompt, new_tokens, workload.adapter(index), workload.schema(index))

    if prefix:
        await timed_request(http, target, fresh_body(1), 1)
    bodies = [fresh_body(workload.output_tokens, index) for index in range(workload.requests)]
    seats = asyncio.Semaphore(workload.concurrency or workload.requests)

    async def one(body: bytes) -> Timing:
        async with seats:
            return await timed_request(http, target, body, workload.output_tokens)

    start, cpu = perf_counter(), process_time()
    timings = await asyncio.gather(*map(one, bodies))
    wall = perf_counter() - start
    result = {
        "ttft_ms": 1e3 * median(timing.first_token for timing in timings),
        "client_cpu": (process_time() - cpu) / wall,  # Near 1, the client is the limit.
    }
    if len(firsts := [timing.first_token for timing in timings]) >= 20:
        result["ttft_p95_ms"] = 1e3 * quantiles(firsts, n=20, method="inclusive")[18]
    if workload.output_tokens > 1:
        result["tokens_per_s"] = workload.requests * workload.output_tokens / wall
    if len(gaps := [gap for timing in timings for gap in timing.gaps]) > 1:
        result["gap_ms"] = 1e3 * median(gaps)
        result["gap_p99_ms"] = 1e3 * quantiles(gaps, n=100, method="inclusive")[98]
        result["gap_max_ms"] = 1e3 * max(timing.longest_wait for timing in timings)
    return {key: round(value, 2) for key, value in result.items()}
