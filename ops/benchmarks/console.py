"""The load time of the console's pages, with the control plane benchmark's data and 1,000 adapters.

python ops/benchmarks/console.py MODEL [POSTGRES_URL_OF_AN_EMPTY_DATABASE]
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import httpx
from adapters import make
from control_plane import fill
from playwright.sync_api import Page, sync_playwright
from serving import ADMIN_KEY, serving

from admin.db import migrate
from admin.db.database import Database

ADAPTERS = 1000
REPETITIONS = 5
_SHOWS = "text => document.querySelector('main').textContent.includes(text)"


def measure(page: Page) -> None:
    def visit(name: str) -> Callable[[], None]:
        return partial(page.get_by_role("link", name=name, exact=True).click)

    def search(text: str) -> Callable[[], None]:
        return partial(page.get_by_role("searchbox").first.fill, text)

    def choose(label: str, option: str) -> Callable[[], object]:
        return partial(page.get_by_label(label, exact=True).select_option, option)

    # Each step's name, its action, and a text that shows once it is done.
    steps: list[tuple[str, Callable[[], object], str]] = [
        ("teams", visit("Teams"), "team 999"),
        ("a search of the teams", search("team 123"), "team 123"),
        ("keys", visit("Keys"), "app 9999"),
        ("their next page", page.get_by_role("button", name="Next").click, "app 9970"),
        ("a search of them", search("app 1234"), "app 1234"),
        ("adapters", visit("Adapters"), f"a{ADAPTERS - 1}"),
        ("a search of those", search("a123"), "a123"),
        ("a day's usage", visit("Usage"), "All others"),
        ("30 days'", choose("Time", "Last 30 days"), "Tokens by day"),
        ("today's", choose("Time", "Today"), "Tokens by hour"),
        ("a year's", choose("Time", "Last year"), "Tokens by day"),
        ("this month's statement", visit("Statement"), "key_0"),
        ("last month's", partial(page.get_by_label("Month").select_option, index=1), "key_0"),
        ("the overview", visit("Overview"), "Version "),
    ]
    times: dict[str, list[float]] = {name: [] for name, _, _ in steps}
    for name, act, shown in steps * REPETITIONS:
        started = time.perf_counter()
        act()
        page.wait_for_function(_SHOWS, arg=shown)
        times[name].append(1e3 * (time.perf_counter() - started))
    for name, runs in times.items():
        print(f"{median(runs):5.0f} ms ({min(runs):.0f} to {max(runs):.0f})  {name}")


def main(model: str, database_url: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        database_url = database_url or f"sqlite:///{folder}/appliance.db"
        database = Database(database_url)
        migrate.upgrade(database)
        fill(database)
        make(model, Path(folder, "sources"), ADAPTERS)
        flags = "--log-level", "warning", "--database-url", database_url
        with serving(model, *flags, data=folder) as (_, url):
            with httpx.Client(headers={"X-API-Key": ADMIN_KEY}, timeout=60) as http:
                for index, source in enumerate(Path(folder).glob("sources/qv*")):
                    body = {"name": f"a{index}", "source": str(source)}
                    http.post(f"{url}/admin/v1/adapters", json=body).raise_for_status()
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(bypass_csp=True)  # For the script that waits for a text.
            page.goto(url)
            page.get_by_label("API key").fill(ADMIN_KEY)
            page.keyboard.press("Enter")
            measure(page)


if __name__ == "__main__":
    main(*sys.argv[1:])
