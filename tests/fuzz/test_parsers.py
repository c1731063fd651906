import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.server import ROOT

RUNS = 300


@pytest.mark.skipif(not find_spec("atheris"), reason="atheris has no build for this machine")
def test_a_short_seeded_run_finds_nothing(tmp_path):
    from tests.fuzz.targets import TARGETS

    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.parsers", "-seed=1", f"-runs={RUNS}"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONHASHSEED": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout
    assert re.findall(r"executed_units: (\d+)", result.stdout) == [str(RUNS)] * len(TARGETS)
