"""The packages that these tests run on are those of the GPU image."""

from importlib.metadata import distributions

from packaging.utils import canonicalize_name

from tests.support.server import ROOT


def test_these_tests_run_on_the_versions_that_the_image_ships():
    lines = (ROOT / "ops/container/constraints-gpu.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    installed = {}
    for package in distributions():  # In the order of imports.
        installed.setdefault(canonicalize_name(package.name), package.version.split("+")[0])
    assert {name: installed.get(name) for name in pins} == pins
