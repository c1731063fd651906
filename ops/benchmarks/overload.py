"""Goodput under overload, and whether a client that waits gets every answer.

python ops/benchmarks/overload.py MODEL [FLAGS OF SERVE]
"""

import argparse
import asyncio
import random
from contextlib import suppress
from statistics import quantiles
from time import perf_counter

import aiohttp
import uvloop
from serving import API_KEY, serving

from appliance.bench.client import Api, BenchError, Target, timed_request
from appliance.launch.host import raise_open_file_limit


class Client:
    """A client that sends requests of one shape."""

    def __init__(self, http: aiohttp.ClientSession, target: Target, options: argparse.Namespace):
        self._http = http
        self._target = target
        self.options = options

    async def send(self) -> None:
        # Lengths differ, so that requests do not end together.
        count = random.randint(self.options.output // 2, self.options.output * 3 // 2)
        body = self._target.body(self._target.random_prompt(self.options.input), count)
        await timed_request(self._http, self._target, body, count)


class Trial:
    """One measurement: how requests end within a window that opens once the queue has filled."""

    def __init__(self, client: Client, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout
        self._seconds = client.options.seconds
        self._opens_at = perf_counter() + self._seconds / 2
        self._latencies: list[float] = []
        self._num_refusals = 0
        self._num_timeouts = 0

    @property
    def goodput(self) -> float:
        return float(len(self._latencies) / self._seconds)

    @property
    def is_over(self) -> bool:
        return bool(perf_counter() > self._opens_at + self._seconds)

    @property
    def is_counting(self) -> bool:
        return perf_counter() > self._opens_at and not self.is_over

    async def send(self) -> None:
        started = perf_counter()
        try:
            await asyncio.wait_for(self._client.send(), self._timeout)
        except TimeoutError:
            if self.is_counting:
                self._num_timeouts += 1
        except BenchError as error:
            if error.status not in (429, 503):
                raise
            if self.is_counting:
                self._num_refusals += 1
        else:
            if self.is_counting:
                self._latencies.append(perf_counter() - started)

    async def run_closed_loop(self) -> None:
        """Sends requests one after another."""
        while not self.is_over:
            await self.send()

    async def run_open_loop(self, rate: float) -> None:
        """Sends requests as a Poisson process of `rate` a second."""
        async with asyncio.TaskGroup() as tasks:
            due = perf_counter()
            while not self.is_over:
                tasks.create_task(self.send())
                due += random.expovariate(rate)
                await asyncio.sleep(due - perf_counter())

    def __str__(self) -> str:
        line = f"{self.goodput:.2f} answers/s"
        if len(self._latencies) > 1:
            line += f" (p95 {quantiles(self._latencies, n=20)[-1]:.1f} s)"
        return f"{line}, {self._num_timeouts} timeouts, {self._num_refusals} refusals"


async def send_all_and_wait(client: Client, count: int) -> None:
    answers = 0

    async def send() -> None:
        nonlocal answers
        with suppress(BenchError):
            await client.send()
            answers += 1

    started = perf_counter()
    await asyncio.gather(*(send() for _ in range(count)))
    print(f"{count:,} at once: {answers:,} answered, in {perf_counter() - started:.0f} s")


async def measure(url: str, options: argparse.Namespace) -> None:
    target = Target(
        url=url, headers={"Authorization": f"Bearer {API_KEY}"}, api=Api.GENERATE, max_token_id=300
    )
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=target.headers,
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        client = Client(http, target, options)
        server_info = await http.get(f"{url}/server_info")
        slots = (await server_info.json())["max_running_requests"]
        full = Trial(client, timeout=None)
        await asyncio.gather(*(full.run_closed_loop() for _ in range(slots * 3 // 2)))
        print(f"a full batch: {full}", flush=True)
        flood = Trial(client, options.timeout)
        await flood.run_open_loop(options.load * full.goodput)
        share = flood.goodput / full.goodput
        print(f"{options.load:g} times that rate: {flood}; {share:.2f} of the peak", flush=True)
        # With the same key, whose clients have just been timing out.
        await send_all_and_wait(client, options.backlog)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", type=int, default=32, help="tokens of a prompt")
    parser.add_argument("--output", type=int, default=16, help="mean tokens of a reply")
    parser.add_argument("--seconds", type=float, default=60, help="of each measurement")
    parser.add_argument("--load", type=float, default=3, help="arrivals over capacity")
    parser.add_argument(
        "--timeout", type=float, default=12, help="after which a client disconnects"
    )
    parser.add_argument("--backlog", type=int, default=10_000, help="requests with no timeout")
    options, flags = parser.parse_known_args()
    raise_open_file_limit()
    with serving(*flags, "--log-level", "error") as (url, _):
        uvloop.run(measure(url, options))


if __name__ == "__main__":
    main()
