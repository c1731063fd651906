"""Goodput under overload, and whether a caller who waits gets everything.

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


class Caller:
    """Sends requests of one shape."""

    def __init__(self, http: aiohttp.ClientSession, target: Target, options: argparse.Namespace):
        self._http, self._target, self.options = http, target, options

    async def ask(self) -> None:
        # Lengths differ, so that requests do not end together.
        count = random.randint(self.options.output // 2, self.options.output * 3 // 2)
        body = self._target.body(self._target.random_prompt(self.options.input), count)
        await timed_request(self._http, self._target, body, count)


class Trial:
    """Counts how the calls end in a window, which begins when the queue has filled."""

    def __init__(self, caller: Caller, timeout: float | None) -> None:
        self._caller, self._timeout = caller, timeout
        self._seconds = caller.options.seconds
        self._opens = perf_counter() + self._seconds / 2
        self._latencies: list[float] = []
        self._refusals = self._hang_ups = 0

    @property
    def goodput(self) -> float:
        return float(len(self._latencies) / self._seconds)

    @property
    def is_over(self) -> bool:
        return bool(perf_counter() > self._opens + self._seconds)

    @property
    def is_counting(self) -> bool:
        return perf_counter() > self._opens and not self.is_over

    async def ask(self) -> None:
        started = perf_counter()
        try:
            await asyncio.wait_for(self._caller.ask(), self._timeout)
        except TimeoutError:
            self._hang_ups += self.is_counting
        except BenchError as error:
            if error.status not in (429, 503):
                raise
            self._refusals += self.is_counting
        else:
            if self.is_counting:
                self._latencies.append(perf_counter() - started)

    async def keep_asking(self) -> None:
        while not self.is_over:
            await self.ask()

    async def arrive(self, rate: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            due = perf_counter()
            while not self.is_over:
                tasks.create_task(self.ask())
                due += random.expovariate(rate)
                await asyncio.sleep(due - perf_counter())

    def __str__(self) -> str:
        line = f"{self.goodput:.2f} answers/s"
        if len(self._latencies) > 1:
            line += f" (p95 {quantiles(self._latencies, n=20)[-1]:.1f} s)"
        return f"{line}, {self._hang_ups} hang-ups, {self._refusals} refusals"


async def send_all_and_wait(caller: Caller, count: int) -> None:
    answers = 0

    async def ask() -> None:
        nonlocal answers
        with suppress(BenchError):
            await caller.ask()
            answers += 1

    started = perf_counter()
    await asyncio.gather(*(ask() for _ in range(count)))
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
        caller = Caller(http, target, options)
        slots = (await (await http.get(f"{url}/server_info")).json())["max_running_requests"]
        full = Trial(caller, timeout=None)
        await asyncio.gather(*(full.keep_asking() for _ in range(slots * 3 // 2)))
        print(f"a full batch: {full}", flush=True)
        flood = Trial(caller, options.timeout)
        await flood.arrive(options.load * full.goodput)
        share = flood.goodput / full.goodput
        print(f"{options.load:g} times that rate: {flood}; {share:.2f} of the peak", flush=True)
        # With the same key, whose callers have just been hanging up.
        await send_all_and_wait(caller, options.backlog)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", type=int, default=32, help="tokens of a prompt")
    parser.add_argument("--output", type=int, default=16, help="mean tokens of a reply")
    parser.add_argument("--seconds", type=float, default=60, help="of each measurement")
    parser.add_argument("--load", type=float, default=3, help="arrivals over capacity")
    parser.add_argument("--timeout", type=float, default=12, help="after which a caller hangs up")
    parser.add_argument("--backlog", type=int, default=10_000, help="requests of one who waits")
    options, flags = parser.parse_known_args()
    raise_open_file_limit()
    with serving(*flags, "--log-level", "error") as (url, _):
        uvloop.run(measure(url, options))


if __name__ == "__main__":
    main()
