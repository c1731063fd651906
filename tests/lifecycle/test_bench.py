"""`appliance bench --launch` leaves no server running."""

import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.server import ROOT, environment, wait_for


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
