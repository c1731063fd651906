"""`appliance bench` loads a real server, and leaves none running that it launched."""

import json
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from appliance.bench.client import Api
from tests.support.server import KEY, ROOT, Server, command, environment, wait_for


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=str)
def test_a_bench_that_is_stopped_stops_its_server(stop_signal, tmp_path):
    started = tmp_path / "started"
    launch = shlex.join(["sh", "-c", 'sleep 0.3; touch "$0"; exec sleep 60', str(started)])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        words = ["-m", "appliance", "bench", "--url", url, "--api-key", "k", "--launch", launch]
        python = ["env", "--default-signal", sys.executable]  # Whatever the test's parent ignores.
        with subprocess.Popen([*python, *words], cwd=ROOT, env=environment()) as bench:
            wait_for(started.exists)
            (server,) = psutil.Process(bench.pid).children()
            bench.send_signal(stop_signal)
            assert bench.wait(30) == 130
    assert not server.is_running()


@pytest.mark.long
def test_sampled_workloads_run_on_every_api(tiny, tmp_path):
    sizes = "--requests 8 --input-tokens 6 --output-tokens 9 --request-rate 50 --max-token-id 300"
    with Server(tiny, tmp_path / "data") as server:
        local = "--url", server.url, "--api-key", KEY, "--repetitions", 1
        for api in Api:
            output = tmp_path / api
            words = "--only", "W12,W14", "--api", api, "--output", output
            done = command("bench", *local, *sizes.split(), *words)
            assert done.returncode == 0, done.stderr
            results = json.loads(output.read_text())["workloads"].values()
            figures = [(run["tokens_per_s"] > 0, "ttft_ms" in run) for (run,) in results]
            assert figures == [(True, True), (True, False)]
