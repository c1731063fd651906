"""Checks the manual against the code, without starting a server."""

import ast
import re
import shlex

import pytest

from appliance.config.sources import read_settings
from tests.support.manual import PAGES, code_blocks
from tests.support.server import ROOT

SOURCE_FOLDERS = "appliance", "admin", "migrations", "ops", "tests", "examples"
NOT_OUR_FILES = {"utils.py"}  # A convention names it, to forbid it.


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


def named_paths(text):
    """The source paths in a page: whole ones anywhere, and short ones in code spans."""
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*[\w/]", text)
    packages = "|".join(path.parent.name for path in ROOT.glob("appliance/*/__init__.py"))
    paths += re.findall(rf"`((?:{packages})/[\w./-]*|[\w./-]+\.(?:py|js))`", text)
    return {path.rstrip("/") for path in paths} - NOT_OUR_FILES


def test_named_source_paths_exist():
    files = [
        f"/{path.relative_to(ROOT)}/"
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    named = {(page.name, path) for page in PAGES for path in named_paths(page.read_text())}
    assert len(named) > 100
    missing = [(page, path) for page, path in named if not any(f"/{path}/" in f for f in files)]
    assert sorted(missing) == []


def string_literals(path):
    """The strings of a source file, without its docstrings. An f-string's values become `…`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    assert len(quotes) > 50
    sources = [*ROOT.glob("appliance/**/*.py"), *ROOT.glob("admin/**/*.py")]
    literals = "\n".join(literal for path in sources for literal in string_literals(path))
    patterns = {quote: ".*".join(map(re.escape, quote.split("…"))) for quote in quotes}
    assert [quote for quote in quotes if not re.search(patterns[quote], literals)] == []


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
    lines = re.findall(r"^appliance (?:serve|doctor|check-parallel) (.*)", script, re.M)
    assert len(lines) > 10
    for line in lines:
        read_settings(shlex.split(line, comments=True), {})
