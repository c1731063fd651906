"""The example of an RL loop, against a real model."""

import re
import subprocess
import sys

import pytest

from tests.support.models import SMOL
from tests.support.server import ROOT, Server, environment


@pytest.mark.long
def test_the_rl_loop_raises_its_reward(tmp_path):
    with Server(SMOL, tmp_path, "--trusted-network", "127.0.0.1") as server:
        script = [sys.executable, ROOT / "examples/rl_loop.py", "--url", server.url]
        done = subprocess.run(script, env=environment(), capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    rewards = [
        float(found) for found in re.findall(r"^step-\d+: reward ([\d.]+)", done.stdout, re.M)
    ]
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3])
