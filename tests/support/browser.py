"""Debian's Chromium, driven as a person would drive it."""

import runpy
import shutil
from contextlib import contextmanager
from functools import cache

from playwright.sync_api import expect, sync_playwright

from tests.support.server import ROOT

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
PAGES = ["Overview", "Models", "Teams", "Keys", "Usage", "Statement", "Adapters", "Weights"]
PAGES += ["Profiles and cache", "Requests", "Batches", "Audit", "Playground", "My limits"]


@contextmanager
def chromium():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET.split()
        )


@cache
def axe():
    """The source of axe-core, the accessibility checker."""
    fetch = runpy.run_path(ROOT / "ops/console/libraries.py")["fetch"]
    return fetch("axe-core")["axe.min.js"].decode()


class Console:
    """A browser page that shows a server's console, signed in with any key, and records errors."""

    def __init__(self, browser, server, key, **options):
        options = {"viewport": {"width": 1360, "height": 860}} | options
        page = browser.new_page(**options)
        self.page = page
        self.errors = []
        self.urls = []
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.urls.append(request.url))
        page.goto(server.admin_url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")

    def visit(self, title):
        self.page.get_by_role("link", name=title, exact=True).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(title)
        expect(self.page.get_by_text("Loading…")).to_have_count(0)

    def press(self, name):
        """Clicks a button: in the dialog, if one is open."""
        dialog = self.page.get_by_role("dialog")
        scope = dialog if dialog.count() else self.page
        scope.get_by_role("button", name=name, exact=True).click()

    def sees(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def check_each_page(self, titles=PAGES):
        """Each page must be accessible, and no wider than the window."""
        for title in titles:
            self.visit(title)
            assert self.serious_findings() == [], title
            width = self.page.evaluate("document.documentElement.scrollWidth")
            assert width <= self.page.viewport_size["width"], title

    def serious_findings(self):
        self.page.evaluate(axe())
        found = self.page.evaluate("axe.run({preload: false})")["violations"]
        return [
            (finding["id"], finding["nodes"][0]["html"])
            for finding in found
            if finding["impact"] in ("serious", "critical")
        ]
