"""Runs workloads against a server, which it can also start and time."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from statistics import median, quantiles
from time import perf_counter, process_time
from typing import Any, TypedDict

import aiohttp

from appliance.bench.client import Api, BenchError, Target, Timing, output_ids, timed_request
from appliance.bench.workloads import Workload

_START_SECONDS = 600
_PROBE_TOKENS = 16  # In the prompt that asks whether the server is up.


class Results(TypedDict):
    """The results of a benchmark, as `--output` writes them: each workload has a list of runs."""

    start_s: float | None
    kv_pool_tokens: int | None
    workloads: dict[str, list[dict[str, float]]]


async def measure(
    target: Target, workloads: Mapping[str, Workload], repetitions: int, command: list[str]
) -> Results:
    """Runs each workload `repetitions` times, on the server that `command` starts, if any."""
    results = Results(start_s=None, kv_pool_tokens=None, workloads={})
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(sock_read=_START_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector, headers=target.headers, timeout=timeout
    ) as http:
        # No longer than the workloads' prompts, so that it fits any context that they fit.
        probe_tokens = min([_PROBE_TOKENS, *(one.input_tokens for one in workloads.values())])
        started = perf_counter()
        with _launched(command) as server:
            await _wait_for_first_reply(http, target, server, probe_tokens)
            results["start_s"] = round(perf_counter() - started, 2) if server else None
            try:
                info = await _get(http, f"{target.url}/server_info")
                results["kv_pool_tokens"] = info.get("max_total_num_tokens")
                if not repetitions:
                    return results
                for name, workload in workloads.items():
                    await _run_once(http, target, _warm_up(workload))
                    runs = [await _run_once(http, target, workload) for _ in range(repetitions)]
                    results["workloads"][name] = runs
                    print(f"{name} done", file=sys.stderr)
            except aiohttp.ClientError as error:
                raise BenchError(f"lost {target.url}: {error}") from None
    return results


def _warm_up(workload: Workload) -> Workload:
    """A short run at the workload's concurrency."""
    concurrency = min(workload.concurrency or workload.requests, workload.requests)
    output_tokens = min(workload.output_tokens, 16)
    return replace(
        workload, requests=concurrency, output_tokens=output_tokens, turns=1, request_rate=None
    )


@contextlib.contextmanager
def _launched(command: list[str]) -> Iterator[subprocess.Popen[bytes] | None]:
    """Runs a server, if there is a command, and ends its whole process group afterwards."""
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


async def _wait_for_first_reply(
    http: aiohttp.ClientSession,
    target: Target,
    server: subprocess.Popen[bytes] | None,
    probe_tokens: int,
) -> None:
    deadline = perf_counter() + _START_SECONDS
    while True:
        try:
            if target.api is not Api.GENERATE and not target.model:
                models = (await _get(http, f"{target.url}/v1/models")).get("data")
                target.model = models[0]["id"] if models else None
            await timed_request(http, target, target.body(target.random_prompt(probe_tokens), 1), 1)
        except (aiohttp.ClientError, BenchError) as error:
            may_be_starting = not isinstance(error, BenchError) or (error.status or 0) >= 500
            is_alive = server is not None and server.poll() is None
            if not (may_be_starting and is_alive) or perf_counter() > deadline:
                raise BenchError(f"no reply from {target.url}: {error}") from None
            await asyncio.sleep(0.1)
        else:
            return


async def _get(http: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    async with http.get(url) as reply:
        return await reply.json() if reply.ok else {}


async def _run_once(
    http: aiohttp.ClientSession, target: Target, workload: Workload
) -> dict[str, float]:
    prefix = target.random_prompt(workload.shared_prefix)

    num_tokens = workload.output_tokens

    def fresh_prompt() -> list[Any]:
        return prefix + target.random_prompt(workload.input_tokens)

    def body_of(index: int, prompt: list[Any], new_tokens: int = num_tokens) -> bytes:
        adapter, schema = workload.adapter(index), workload.schema(index)
        return target.body(prompt, new_tokens, adapter, schema, workload.decoding)

    if prefix:
        await timed_request(http, target, body_of(0, fresh_prompt(), 1), 1)
    distinct = [fresh_prompt() for _ in range(0, workload.requests, workload.group_size)]
    prompts = [distinct[index // workload.group_size] for index in range(workload.requests)]
    first_bodies = [body_of(index, prompt) for index, prompt in enumerate(prompts)]
    concurrency_limit = asyncio.Semaphore(workload.concurrency or workload.requests)
    timings: list[Timing] = []

    async def send(body: bytes, kept_events: list[bytes] | None = None) -> None:
        async with concurrency_limit:
            timings.append(await timed_request(http, target, body, num_tokens, kept_events))

    async def run_session(index: int, arrival: float) -> None:
        prompt = prompts[index]
        body = first_bodies[index]
        await asyncio.sleep(arrival)
        for _ in range(workload.turns - 1):
            events: list[bytes] = []
            await send(body, events)
            reply = output_ids(events, num_tokens)
            prompt = prompt + reply + target.random_prompt(workload.turn_tokens)
            body = body_of(index, prompt)
        await send(body)

    started_at = perf_counter()
    cpu_at_start = process_time()
    await asyncio.gather(*map(run_session, range(workload.requests), _arrivals(workload)))
    wall_seconds = perf_counter() - started_at
    return _summarize(workload, timings, wall_seconds, process_time() - cpu_at_start)


def _arrivals(workload: Workload) -> list[float]:
    """When each session begins, in seconds. It is the same in each run, and so for each server."""
    if not workload.request_rate:
        return [0] * workload.requests
    generator = random.Random(0)
    gaps = [generator.expovariate(workload.request_rate) for _ in range(workload.requests - 1)]
    return list(accumulate(gaps, initial=0))


def _summarize(
    workload: Workload, timings: list[Timing], wall_seconds: float, cpu_seconds: float
) -> dict[str, float]:
    """The figures of one run. Those named `gap` are inter-token latencies."""
    streams = timings if workload.decoding.is_streamed else []
    ttfts = [timing.first_token for timing in streams]
    gaps = [gap for timing in streams for gap in timing.inter_token]
    result = {"client_cpu": cpu_seconds / wall_seconds}  # Near 1, the client is the bottleneck.
    if ttfts:
        result["ttft_ms"] = 1e3 * median(ttfts)
    if len(ttfts) >= 20:
        result["ttft_p95_ms"] = 1e3 * quantiles(ttfts, n=20, method="inclusive")[18]
    if workload.output_tokens > 1:
        result["tokens_per_s"] = len(timings) * workload.output_tokens / wall_seconds
    if workload.turns > 1:
        num_cached = sum(timing.cached_tokens for timing in timings)
        result["cached_percent"] = 100 * num_cached / workload.num_prompt_tokens
    if len(gaps) > 1:
        result["gap_ms"] = 1e3 * median(gaps)
        result["gap_p99_ms"] = 1e3 * quantiles(gaps, n=100, method="inclusive")[98]
        result["gap_max_ms"] = 1e3 * max(timing.longest_wait for timing in timings)
    return {key: round(value, 2) for key, value in result.items()}
