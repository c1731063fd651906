"""The Usage and Statement pages: their ranges, their names and their money."""

import csv
import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.server import bearer

pytestmark = [pytest.mark.stack, pytest.mark.long]
SOON = {"timeout": 15_000}
# A chart is a canvas, so its labels are recorded as they are drawn.
RECORD_LABELS = """() => {
  const { prototype } = CanvasRenderingContext2D;
  const { clearRect, fillText } = prototype;
  prototype.clearRect = function (...rest) { window.labels = []; clearRect.apply(this, rest); };
  prototype.fillText = function (...rest) { labels.push(rest[0]); fillText.apply(this, rest); };
}"""
BARS_WIDTH = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, canvas.height - 45, canvas.width, 1);
  return data.filter((value, at) => at % 4 === 3 && value === 255).length;
}"""


def day(ago=0):
    return datetime.now(UTC).date() - timedelta(days=ago)


def short(date):
    return f"{date:%b} {date.day}"


@pytest.fixture
def usage(console, server):
    """The Usage page, on which a new key has used 8 tokens."""
    key = server.new_key()
    server.generate(key).raise_for_status()
    console.page.evaluate(RECORD_LABELS)
    console.visit("Usage")
    return console.row(key["name"])


def choose_days(page, first, last):
    page.get_by_label("Time", exact=True).select_option("Between two days")
    page.get_by_label("From (UTC)").fill(str(first))
    page.get_by_label("To (UTC)").fill(str(last))


def until_true(page, check):
    for _ in range(150):
        if check():
            return
        page.wait_for_timeout(100)
    pytest.fail(f"the chart has the labels {page.evaluate('window.labels')}")


@pytest.mark.parametrize("way", ["Today", "both ends"])
def test_today_has_bars_and_names_the_time_under_the_pointer(console, expect, usage, way):
    page = console.page
    if way == "Today":
        page.get_by_label("Time", exact=True).select_option("Today", **SOON)
    else:
        choose_days(page, day(), day())
    expect(page.get_by_text("Times in UTC")).to_be_visible(**SOON)
    until_true(page, lambda: page.locator("canvas").evaluate(BARS_WIDTH) > 10)
    page.locator(".u-over").hover(position={"x": 5, "y": 50})
    console.sees(f"{short(day())}, 00:00 UTC")


def test_an_axis_names_each_day(console, usage):
    page = console.page
    choose_days(page, day(1), day())
    until_true(page, lambda: {short(day(1)), short(day())} <= {*page.evaluate("labels")})


@pytest.mark.parametrize(
    ("first", "last", "error"),
    [(2, 5, "The first day is after the last."), (1000, 0, "Choose at most 1,000 days.")],
)
def test_a_range_that_cannot_be_drawn_is_refused(console, expect, usage, first, last, error):
    page = console.page
    choose_days(page, day(first), day(last))
    expect(page.get_by_role("alert")).to_have_text(error, **SOON)
    expect(page.locator("canvas, table")).to_have_count(0)
    expect(page.get_by_role("button", name="Download CSV")).to_be_disabled()
    choose_days(page, day(1), day())
    expect(usage).to_be_visible()


def test_a_row_has_its_total(expect, usage):
    expect(usage.locator("[data-label='Total tokens']")).to_have_text("8", **SOON)


def test_tenants_and_keys_of_one_name_are_told_apart(browser, console, expect, server):
    from tests.support.browser import Console

    page = console.page
    revoked = server.new_key(name="twin")
    server.generate(revoked, 300).raise_for_status()
    server.admin.delete(f"/keys/{revoked['id']}").raise_for_status()
    reused = server.new_key(name="twin")
    server.generate(reused, 200).raise_for_status()
    server.generate(server.new_key(tenant="twin"), 100).raise_for_status()
    names = [f"twin ({revoked['id']})", f"twin ({reused['id']})", "twin"]
    console.visit("Usage")
    expect(console.row("twin").locator("td:first-child")).to_have_text(names, **SOON)
    legend = page.get_by_role("listitem").filter(has_text="twin")
    expect(legend).to_have_text([f"{names[0]} 303", f"{names[1]} 203", "twin 103"], **SOON)
    with page.expect_download() as saving:
        console.press("Download CSV")
    rows = csv.DictReader(saving.value.path().read_text().splitlines())
    assert set(names) <= {row["tenant_name"] for row in rows}
    page.get_by_label("By", exact=True).select_option("Key")
    expect(legend).to_have_text([f"{names[0]} 303", f"{names[1]} 203"])
    expect(console.row(reused["id"])).to_contain_text("203")

    console.visit("Statement")
    page.get_by_role("link", name="twin", exact=True).click()
    console.sees("Lines of “twin”")
    expect(page.locator("[data-label='Total tokens']")).to_have_text(["103"])
    viewer = Console(browser, server, server.new_key(scopes=["metrics"])["secret"])
    viewer.visit("Statement")
    viewer.page.get_by_role("link", name="twin", exact=True).click()
    expect(viewer.page.locator("[data-label='Total tokens']")).to_have_text(["103"], **SOON)
    viewer.page.close()


def test_cost_keeps_every_digit_and_users_are_a_grouping(console, expect, server):
    page = console.page
    prices = {"input": "999999999.000001", "output": "0"}
    server.admin.patch("/models/default", json={"prices": prices}).raise_for_status()
    key = server.new_key(tenant="dear")
    for user in ["<b>ann"] * 33 + ["bob"]:
        body = {"prompt": [7] * 333, "max_tokens": 1, "user": user}
        server.http.post("/v1/completions", json=body, headers=bearer(key["secret"]))
    console.visit("Usage")
    page.get_by_label("By", exact=True).select_option("User", **SOON)
    page.get_by_label("Chart").select_option("Cost")
    cost = "[data-label='Cost (USD)']"
    # A float has too few digits for it.
    expect(console.row("<b>ann").locator(cost)).to_have_text("10,988,999.989011010989")
    expect(page.get_by_role("listitem")).to_have_text(["<b>ann 10,988,999.99", "bob 333,000.00"])
    console.visit("Statement")
    expect(console.row("dear").locator(cost)).to_have_text(["11,321,999.988678011322"] * 2)
    page.get_by_label("Month (UTC)").select_option(index=1)
    expect(page.get_by_role("main")).to_contain_text(re.compile("Nothing was used in this month"))


@pytest.mark.parametrize("title", ["Usage", "Statement", "Audit"])
def test_the_keyboard_reaches_every_control(console, server, title):
    server.generate(server.new_key(tenant="by keyboard")).raise_for_status()
    console.visit(title)
    controls = console.page.locator("main").locator("a, button:enabled, input, select")
    unreached = set(range(controls.count()))
    assert len(unreached) >= 3
    for _ in range(len(unreached) + 10):
        console.page.keyboard.press("Tab")
        unreached.discard(controls.evaluate_all("all => all.indexOf(document.activeElement)"))
    assert unreached == set()
