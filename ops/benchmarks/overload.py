"""Goodput as random arrivals pass capacity.

python ops/benchmarks/overload.py INPUT_TOKENS OUTPUT_TOKENS SECONDS [FLAGS OF SERVE]
"""

import asyncio
import random
import sys
from statistics import quantiles
from time import perf_counter

import aiohttp
import uvloop
from serving import API_KEY, serving

from appliance.bench.client import Api, BenchError, Target, timed_request

INPUT, OUTPUT, SECONDS = map(int, sys.argv[1:4])
WARM_UP = SECONDS / 4


class Trial:
    """Counts the replies that end in a window, which begins when the queue has filled."""

    def __init__(self, http: aiohttp.ClientSession, target: Target) -> None:
        self._http, self._target, self._opens = http, target, perf_counter() + WARM_UP
        self.answers: list[float] = []
        self.refusals: list[float] = []

    @property
    def is_over(self) -> bool:
        return perf_counter() > self._opens + SECONDS

    async def ask(self) -> None:
        count = random.randint(OUTPUT // 2, OUTPUT * 3 // 2)  # So that they do not end together.
        body = self._target.body(self._target.random_prompt(INPUT), count)
        times, started = self.answers, perf_counter()
        try:
            await timed_request(self._http, self._target, body, count)
        except BenchError as error:
            if error.status not in (429, 503):
                raise
            times = self.refusals
        if perf_counter() > self._opens and not self.is_over:
            times.append(perf_counter() - started)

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

    def report(self, label: str) -> None:
        line = f"{label}: {len(self.answers) / SECONDS:.2f} answers/s"
        for name, times in ("answers", self.answers), ("refusals", self.refusals):
            if len(times) > 1:
                line += f"; {len(times)} {name}, p95 {1e3 * quantiles(times, n=20)[-1]:,.0f} ms"
        print(line, flush=True)


async def measure(url: str) -> None:
    target = Target(url, {"Authorization": f"Bearer {API_KEY}"}, Api.GENERATE, None, 300)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=target.headers) as http:
        slots = (await (await http.get(f"{url}/server_info")).json())["max_running_requests"]
        for _ in range(2):
            full = Trial(http, target)
            await asyncio.gather(*(full.keep_asking() for _ in range(slots * 3 // 2)))
            full.report("a full batch")
            flood = Trial(http, target)
            await flood.arrive(10 * len(full.answers) / SECONDS)
            flood.report("ten times that rate")


if __name__ == "__main__":
    with serving(*sys.argv[4:], "--log-level", "error") as (url, _):
        uvloop.run(measure(url))
