"""`appliance bench --launch` leaves no server behind."""

import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.server import ROOT, environment, wait_for


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=str)
def test_a_bench_that_is_stopped_stops_its_server(ending, tmp_path):
    started = tmp_path / "started"
    launch = shlex.join(["sh", "-c", 'sleep 0.3; touch "$0"; exec sleep 60', str(started)])
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        words = ["-m", "appliance", "bench", "--url", url, "--api-key", "k", "--launch", launch]
        heeding = ["env", "--default-signal", sys.executable]  # Whatever the test's parent ignores.
        with subprocess.Popen([*heeding, *words], cwd=ROOT, env=environment()) as bench:
            wait_for(started.exists)
            (server,) = psutil.Process(bench.pid).children()
            bench.send_signal(ending)
            assert bench.wait(30) == 130
    assert not server.is_running()
