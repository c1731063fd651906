import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment

pytest.importorskip("triton")


def test_every_triton_kernel_compiles_for_hopper():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_hopper"],
        cwd=ROOT,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = (
        "_prepare _add_norm _gated _rotate_store _attend _merge _scan _pick _shrink _expand "
        "_multiply _restore _widen _narrow _group _mix _route _project _tiled _stash _gather "
        "_expand_gated"
    )
    assert set(done.stdout.split()) == set(expected.split())
