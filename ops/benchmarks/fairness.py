"""Fairness on a busy engine: a light tenant's TTFT beside a flood, and the shares of weights.

python ops/benchmarks/fairness.py INPUT_TOKENS OUTPUT_TOKENS SECONDS [FLAGS OF SERVE]
"""

import asyncio
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median, quantiles

import aiohttp
import uvloop
from serving import ADMIN_KEY, serving

from appliance.bench.client import Api, Target, Timing, timed_request

INPUT, OUTPUT, SECONDS = map(int, sys.argv[1:4])
FLOOD = 500


class Tenant:
    """A client with a key of its own, which counts the tokens that it has been served."""

    def __init__(self, url: str, secret: str) -> None:
        self.tokens = 0
        self._target = Target(
            url=url,
            headers={"Authorization": f"Bearer {secret}"},
            api=Api.GENERATE,
            max_token_id=32000,
        )

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._target.headers,
            timeout=aiohttp.ClientTimeout(),
        )

    async def generate(self, http: aiohttp.ClientSession, output: int) -> Timing:
        body = self._target.body(self._target.random_prompt(INPUT), output)
        timing = await timed_request(http, self._target, body, output)
        self.tokens += INPUT + output
        return timing

    @asynccontextmanager
    async def keep_open(self, requests: int) -> AsyncIterator[None]:
        """Keeps this many requests open. Their lengths differ, so that they do not end together."""

        async def repeat() -> None:
            while True:
                await self.generate(http, random.randint(OUTPUT // 2, OUTPUT * 3 // 2))

        async with self.session() as http:
            tasks = [asyncio.create_task(repeat()) for _ in range(requests)]
            await asyncio.sleep(SECONDS / 4)
            yield
            for task in tasks:
                assert task.cancel(), task.exception()
            await asyncio.wait(tasks)


async def measure(url: str, admin_url: str) -> None:
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {ADMIN_KEY}"}) as admin:

        async def tenant(name: str, weight: int = 1) -> Tenant:
            reply = await admin.post(
                f"{admin_url}/admin/v1/keys", json={"name": name, "weight": weight}
            )
            return Tenant(url, (await reply.json())["secret"])

        server_info = await admin.get(f"{url}/server_info")
        slots = (await server_info.json())["max_running_requests"]
        busy = await tenant("busy")
        light = await tenant("light")
        heavy = await tenant("heavy", weight=3)

    for label, queued in ("a full batch", 0), (f"a full batch and {FLOOD} queued", FLOOD):
        async with busy.keep_open(slots + queued), light.session() as http:
            waits = []
            end = asyncio.get_running_loop().time() + SECONDS
            while asyncio.get_running_loop().time() < end:
                timing = await light.generate(http, output=1)
                waits.append(1e3 * timing.first_token)
                await asyncio.sleep(random.uniform(0, SECONDS / 200))
        p95 = quantiles(waits, n=20)[-1]
        print(f"beside {label}: median {median(waits):.0f} ms, p95 {p95:.0f} ms, n={len(waits)}")

    async with busy.keep_open(FLOOD), heavy.keep_open(FLOOD):
        busy.tokens = heavy.tokens = 0
        await asyncio.sleep(SECONDS)
        ratio = heavy.tokens / busy.tokens
        print(f"weights 3 and 1: {heavy.tokens:,} and {busy.tokens:,} tokens, {ratio:.2f} to 1")


if __name__ == "__main__":
    with serving(*sys.argv[4:]) as urls:
        uvloop.run(measure(*urls))
