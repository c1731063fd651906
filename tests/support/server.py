"""Runs `appliance serve` as a user does."""

import os
import re
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import openai
import psutil
from msgspec.json import decode, encode

ROOT = Path(__file__).parents[2]
KEY = "test-key"
ADMIN_KEY = "test-admin-key"


def environment(**more):
    """The environment of a subprocess: ours, without what would change a server's settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("APPLIANCE_")}
    kept.pop("TRITON_INTERPRET", None)
    return kept | more


def command(*args, **options):
    """Runs `appliance ARGS` to its end, and captures its output."""
    return subprocess.run(
        [sys.executable, "-m", "appliance", *map(str, args)],
        **{"cwd": ROOT, "env": environment(), "capture_output": True, "text": True} | options,
        timeout=300,
    )


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def wait_for(condition, seconds=60):
    """Polls until `condition` returns a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def events(response):
    """The JSON events of a finished SSE stream, which must end as the protocol says."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [decode(frame.removeprefix("data: ")) for frame in frames if frame != ": wait"]


class Server:
    """A running `appliance serve`, with clients for its ports.

    With `key=None`, the server generates its keys, and the clients read them from its data folder.
    """

    def __init__(self, model, folder, *flags, key=KEY, device="cpu", program=None, env=None):
        folder.mkdir(exist_ok=True)
        self.data = folder / "data"
        self._log = folder / "serve.log"
        ports = "--port", 0, "--admin-port", 0
        flags = [*ports, "--data-dir", self.data, "--device", device, *flags]
        flags += ["--model-path", model] if model else []
        flags += ["--api-key", key, "--admin-api-key", ADMIN_KEY] if key else []
        if isinstance(model, Path):  # Tiny, and so only slowed by threads that spin.
            env = {"OMP_NUM_THREADS": "1"} | (env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*(program or [sys.executable, "-m", "appliance"]), "serve", *map(str, flags)],
                cwd=folder if program else ROOT,
                env=environment(**env or {}),
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(lambda: "Try it" in self.log or self.process.poll() is not None, 500)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Ready in .*? at (http://[\d.:]+)", self.log)[1]
        self.admin_url = re.search(r"admin API are at (http://[\d.:]+)", self.log)[1]
        self.admin_key = ADMIN_KEY if key else (self.data / "admin.key").read_text().strip()
        self.admin = httpx.Client(
            base_url=f"{self.admin_url}/admin/v1", headers=bearer(self.admin_key), timeout=120
        )
        if not key and "--no-auth" not in flags:
            key = (self.data / "api.key").read_text().strip()
        headers = bearer(key) if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.admin.close()
        self.openai.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def line_of(self, response):
        """A request's line in the log, which is written after its reply has been sent."""
        assert response.status_code == 200, response.text
        line = re.compile(rf"(?m)^.* front: .*{response.headers['x-request-id']}.*\n")
        return wait_for(lambda: line.search(self.log))[0]

    def children(self):
        """The supervisor's child processes, by name."""
        return {p["name"]: psutil.Process(p["pid"]) for p in self.get("/status")["processes"]}

    def kill(self, role, process=None):
        """Kills a child. Pass its `process` if admin cannot answer, to look it up."""
        process = process or self.children()[role]
        process.kill()
        process.wait(30)
        for client in self.http, self.admin:  # Connections that were open to it are dead.
            client._transport.close()

    def restarts(self, role):
        """How often a child has restarted, or False until the server is ready again."""
        status = self.get("/status")
        (child,) = [p for p in status["processes"] if p["name"] == role] or [{"restarts": 0}]
        return status["state"] == "ready" and child["restarts"]

    def get(self, path, **query):
        """A GET on the admin API, which must succeed."""
        response = self.admin.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def create(self, path, **body):
        """A POST on the admin API, which must create something."""
        response = self.admin.post(path, json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def new_key(self, **fields):
        return self.create("/keys", **{"name": uuid.uuid4().hex} | fields)

    def generate(self, key, prompt=5, count=3, **params):
        """Calls /generate with a key from `new_key`, and returns the response, of any status.

        `prompt` is token ids or their number, and `count` the number of tokens to generate.
        """
        ids = prompt if isinstance(prompt, list) else [7] * prompt
        params |= {"max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": ids, "sampling_params": params}
        return self.http.post("/generate", json=body, headers=bearer(key["secret"]))

    def usage(self, key):
        return self.get("/usage", key_id=key["id"], group_by="none")["data"][0]

    def await_running(self, count):
        wait_for(lambda: self.state()["num_running_reqs"] == count)

    def has_requests(self, *, running, waiting):
        state = self.state()
        return (state["num_running_reqs"], state["num_waiting_reqs"]) == (running, waiting)

    def post(self, path, **body):
        """A POST on the data port, which must succeed. A stream is returned as its events."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    def state(self):
        """The first replica's load, from /server_info."""
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_until_idle(self, seconds=60):
        counts = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_adapters_in_use")
        wait_for(lambda: not any(map(self.state().get, counts)), seconds)


def endless_body(prompt=5, **more):
    """The body of a /generate request that outlasts any test."""
    params = {"max_new_tokens": 100_000, "ignore_eos": True}
    return {"input_ids": [7] * prompt, "sampling_params": params, **more}


def send_and_hold(server, body, key=KEY):
    """Sends a /generate request, and returns its socket. Closing that is a client's disconnect."""
    url = httpx.URL(server.url)
    data = encode(body)
    connection = socket.create_connection((url.host, url.port), timeout=60)
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    head += "Connection: close\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
