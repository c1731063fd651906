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
KEY, ADMIN_KEY = "test-key", "test-admin-key"


def environment(**more):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("APPLIANCE_")}
    kept.pop("TRITON_INTERPRET", None)
    return kept | more


def command(*args, **options):
    return subprocess.run(
        [sys.executable, "-m", "appliance", *map(str, args)],
        **{"cwd": ROOT, "env": environment(), "capture_output": True, "text": True} | options,
        timeout=300,
    )


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def events(response):
    """The JSON events of a whole stream, which must end as the protocol says."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [decode(frame.removeprefix("data: ")) for frame in frames if frame != ": wait"]


class Server:
    def __init__(self, model, folder, *flags, key=KEY, device="cpu", program=None, env=None):
        folder.mkdir(exist_ok=True)
        self.data, self._log = folder / "data", folder / "serve.log"
        flags = [
            "--port",
            0,
            "--admin-port",
            0,
            "--data-dir",
            self.data,
            "--device",
            device,
            *flags,
        ]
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
        """A call's line in the log, which is written after its reply has been sent."""
        assert response.status_code == 200, response.text
        line = re.compile(rf"(?m)^.* front: .*{response.headers['x-request-id']}.*\n")
        return wait_for(lambda: line.search(self.log))[0]

    def children(self):
        return {p["name"]: psutil.Process(p["pid"]) for p in self.get("/status")["processes"]}

    def kill(self, role, process=None):
        process = process or self.children()[role]
        process.kill()
        process.wait(30)
        for client in self.http, self.admin:  # Connections that were open to it are dead.
            client._transport.close()

    def restarts(self, role):
        """How often it has died; or False until all is ready again."""
        status = self.get("/status")
        (child,) = [p for p in status["processes"] if p["name"] == role] or [{"restarts": 0}]
        return status["state"] == "ready" and child["restarts"]

    def get(self, path, **query):
        response = self.admin.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def create(self, path, **body):
        response = self.admin.post(path, json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def new_key(self, **fields):
        return self.create("/keys", **{"name": uuid.uuid4().hex} | fields)

    def ask(self, key, prompt=5, count=3, **params):
        """A /generate call with one of `new_key`'s keys, whatever its status."""
        ids = prompt if isinstance(prompt, list) else [7] * prompt
        params |= {"max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": ids, "sampling_params": params}
        return self.http.post("/generate", json=body, headers=bearer(key["secret"]))

    def usage(self, key):
        return self.get("/usage", key_id=key["id"], group_by="none")["data"][0]

    def await_running(self, count):
        wait_for(lambda: self.state()["num_running_reqs"] == count)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    def state(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_until_idle(self, seconds=60):
        counts = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_adapters_in_use")
        wait_for(lambda: not any(map(self.state().get, counts)), seconds)


def endless_body(prompt=5, **more):
    params = {"max_new_tokens": 100_000, "ignore_eos": True}
    return {"input_ids": [7] * prompt, "sampling_params": params, **more}


def send_and_hold(server, body, key=KEY):
    """A connection with a request on it. Closing it is how a client hangs up."""
    url, data = httpx.URL(server.url), encode(body)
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
