"""Checks the manual against the code, without starting a server."""

import re
import shlex

import pytest

from appliance.config.sources import read_settings
from tests.support.manual import PAGES, code_blocks
from tests.support.server import ROOT


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((name, anchor))
    assert broken == []


def test_each_alert_has_a_runbook():
    alerts = (ROOT / "ops/prometheus/alerts.yml").read_text()
    runbooks = set(re.findall(r"runbook: docs/monitoring.md#(\w+)", alerts))
    assert len(runbooks) == alerts.count("- alert:")
    assert runbooks <= anchors(ROOT / "docs/monitoring.md")


def test_each_serve_and_doctor_command_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "secret", "api.key", "admin.key":
        (tmp_path / name).write_text(name * 8)
    script = "".join(block for page in PAGES for block in code_blocks(page, "sh")).replace(
        "\\\n", ""
    )
    script = script.replace("$N", "1").replace("GATEWAY_ADDRESS", "10.0.0.1")
    lines = re.findall(r"^appliance (?:serve|doctor) (.*)", script, re.M)
    assert len(lines) > 10
    for line in lines:
        read_settings(shlex.split(line, comments=True), {})
