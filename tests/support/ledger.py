"""Helpers that compare what callers were given with what the usage ledger charged them."""

import json
import threading
import time

import httpx
import sqlalchemy as sa

from tests.support.server import bearer, wait_for

BUDGET = 1_000_000


class TimedStream:
    """An endless streamed request, which records when each of its tokens arrived."""

    PROMPT_TOKENS = 5

    def __init__(self, server, key, n=1):
        self.is_broken = False
        self._headers = bearer(key["secret"])
        self._n = n
        self._totals = [(0, 0)]  # When, and the tokens so far.
        self._thread = threading.Thread(target=self._read, args=[server.url], daemon=True)
        self._thread.start()

    def delivered(self, seconds_earlier=0):
        """The tokens that had arrived `seconds_earlier` before the last one."""
        totals = self._totals[:]
        until = max(totals[-1][0] - seconds_earlier, 0)
        return max(count for when, count in totals if when <= until)

    def finish(self, server):
        """Aborts the request if it still runs, and returns the number of its tokens."""
        abort = {"json": {"rid": "timed-stream"}, "headers": self._headers, "timeout": 60}
        httpx.post(f"{server.url}/abort_request", **abort).raise_for_status()
        self._thread.join()
        return self.delivered()

    def _read(self, url):
        body = {
            "prompt": [7] * self.PROMPT_TOKENS,
            "max_tokens": 100_000,
            "ignore_eos": True,
            "n": self._n,
            "logprobs": 0,
            "stream": True,
            "rid": "timed-stream",
        }
        options = {"json": body, "headers": self._headers, "timeout": None}
        try:
            with httpx.stream("POST", f"{url}/v1/completions", **options) as reply:
                for line in reply.iter_lines():
                    if line.startswith("data: {"):
                        self._record(json.loads(line.removeprefix("data: ")))
        except httpx.TransportError:
            self.is_broken = True

    def _record(self, event):
        if "error" in event:
            self.is_broken = True
        for choice in event.get("choices", []):
            count = len((choice["logprobs"] or {}).get("tokens", []))
            self._totals.append((time.monotonic(), self._totals[-1][1] + count))


def assert_budget_agrees(server, key):
    """Asserts that a key has exactly the budget that the ledger leaves, and none reserved."""
    usage = server.usage(key)
    left = BUDGET - usage["prompt_tokens"] - usage["completion_tokens"]
    assert server.get(f"/keys/{key['id']}")["token_budget"] == BUDGET

    def remaining():
        refusal = server.generate(key, 1, 100_000, n=11)
        assert refusal.status_code == 429
        return int(refusal.headers["x-ratelimit-remaining-tokens"])

    wait_for(lambda: remaining() == left, 10)


def charged(database):
    """The ledger's requests, prompt tokens and completion tokens."""
    sums = "SELECT sum(requests), sum(prompt_tokens), sum(completion_tokens) FROM usage"
    with database.engine.connect() as connection:
        return tuple(connection.execute(sa.text(f"{sums} WHERE period = 'life'")).one())
