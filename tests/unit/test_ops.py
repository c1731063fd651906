"""The files in ops/: generated ones are current, and what they refer to exists."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import combinations

import pytest
import yaml

from appliance.cli.reference import flags_page
from tests.support.server import ROOT, environment

BOARDS = sorted((ROOT / "ops/grafana/dashboards").glob("*.json"))
# Ids from Grafana's list of units.
UNITS = {
    "bool_yes_no",
    "Bps",
    "bytes",
    "celsius",
    "flops",
    "ops",
    "percentunit",
    "reqps",
    "s",
    "short",
    "watt",
}


def test_the_dashboards_and_the_page_of_flags_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "ops/grafana/generate.py", tmp_path], check=True)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        p.name: p.read_text() for p in BOARDS
    }, "make generate"
    assert (ROOT / "docs/flags.md").read_text() == flags_page(), "make generate"


@pytest.mark.parametrize("path", BOARDS, ids=lambda path: path.stem)
def test_no_panels_overlap_and_each_has_a_unit(path):
    panels = json.loads(path.read_text())["panels"]
    boxes = [panel["gridPos"] for panel in panels]
    cells = [
        {(b["x"] + x, b["y"] + y) for x in range(b["w"]) for y in range(b["h"])} for b in boxes
    ]
    assert not any(a & b for a, b in combinations(cells, 2))
    assert max(box["x"] + box["w"] for box in boxes) == 24
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert {panel["fieldConfig"]["defaults"]["unit"] for panel in panels} <= UNITS


def test_gpu_panels_name_what_nvml_is_read_for():
    shown = set(re.findall(r"appliance_gpu_(\w+)", "".join(path.read_text() for path in BOARDS)))
    assert shown == set(
        re.findall(r'Reading\("(\w+)"', (ROOT / "appliance/telemetry/gpu.py").read_text())
    )


def test_each_alert_has_a_test_and_a_runbook_entry():
    rules = yaml.safe_load((ROOT / "ops/prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    tests = (ROOT / "ops/prometheus/alerts.test.yml").read_text()
    for rule in rules:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert f"alertname: {rule['alert']}\n" in tests
        assert f"### {anchor}\n" in (ROOT / page).read_text().lower()


def test_the_benchmarks_name_only_processes_that_exist():
    code = "".join(path.read_text() for path in (ROOT / "ops/benchmarks").glob("*.py"))
    modules = re.findall(r'child_processes\("([\w.]+)"\)', code)
    assert len(modules) == 2
    assert [module for module in modules if not find_spec(module)] == []


@pytest.mark.long
def test_the_telemetry_benchmark_silences_only_methods_that_exist():
    program = "import telemetry; exec(telemetry.SILENCE)"
    env = environment(PYTHONPATH=str(ROOT))
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "ops/benchmarks", env=env, check=True
    )
