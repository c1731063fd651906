"""Clients that keep a server busy, and count what it has acknowledged."""

import random
import threading
from collections import Counter
from contextlib import suppress

import httpx

from tests.support.ledger import BUDGET
from tests.support.server import bearer, events


class Traffic:
    """Threads that generate text and create keys, until the `with` block ends.

    Each request has one of a few seeds, so that every reply has a known right answer.
    """

    def __init__(self, server, callers=4):
        self.server = server
        self.key = server.new_key(token_budget=BUDGET)
        self.counts = Counter()  # By outcome: "answered", "refused" or "broken".
        self.made_keys = []
        self.wrong = []  # The replies that no fault excuses.
        self._answers = [
            server.post("/generate", **self._body(seed))["output_ids"] for seed in range(4)
        ]
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._threads = [threading.Thread(target=self._generate, args=[i]) for i in range(callers)]
        self._threads.append(threading.Thread(target=self._make_keys))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _body(self, seed):
        params = {"max_new_tokens": 40, "ignore_eos": True, "temperature": 1, "sampling_seed": seed}
        return {"input_ids": [9 + seed] * 20, "sampling_params": params}

    def _generate(self, caller):
        rng = random.Random(caller)
        with httpx.Client(headers=bearer(self.key["secret"]), timeout=120) as http:
            while not self._stop.is_set():
                seed = rng.randrange(4)
                body = self._body(seed) | {"stream": caller % 2 == 1}
                try:
                    reply = http.post(f"{self.server.url}/generate", json=body)
                except httpx.TransportError as error:
                    outcome = "refused" if isinstance(error, httpx.ConnectError) else "broken"
                else:
                    outcome = self._check_reply(reply, body["stream"], seed)
                with self._lock:
                    self.counts[outcome] += 1
                self._stop.wait(0 if outcome == "answered" else 0.2)

    def _check_reply(self, reply, is_stream, seed):
        """Returns the call's outcome, and keeps the reply if it is wrong."""
        if reply.status_code == 503 and "during this request" not in reply.text:
            return "refused"
        if not reply.is_success:
            self.wrong.append(reply.text)
            return "answered"
        last = events(reply)[-1] if is_stream else reply.json()
        if last.get("output_ids") != self._answers[seed]:
            self.wrong.append(last)
        return "answered"

    def _make_keys(self):
        with httpx.Client(headers=bearer(self.server.admin_key), timeout=120) as http:
            while not self._stop.wait(0.3):
                with suppress(httpx.TransportError):
                    name = f"made {random.random()}"
                    reply = http.post(f"{self.server.admin_url}/admin/v1/keys", json={"name": name})
                    if reply.status_code == 201:
                        self.made_keys.append(reply.json())
                    elif reply.status_code not in (503, 507):
                        self.wrong.append(reply.text)
