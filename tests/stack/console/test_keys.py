"""The Keys page does what it says, also to the key that is signed in."""

import json
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.server import wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long]


@pytest.fixture
def sign_in(browser, server):
    from tests.support.browser import Console

    consoles = []

    def sign_in(key):
        consoles.append(Console(browser, server, key["secret"]))
        return consoles[-1]

    yield sign_in
    for console in consoles:
        console.page.close()


def snippet_reply(console):
    text = console.page.locator("pre").filter(has_text="curl").inner_text()
    text = text.replace('"Hello!"}]', '"Hello!"}],"max_tokens":2')
    return json.loads(subprocess.check_output(["bash", "-c", text]))


def num_refusals(server, **filters):
    return sum(row["count"] for row in server.get("/audit", outcome="refused", **filters)["data"])


def hold_reply(page, url):
    """Lets calls through at once, and keeps their replies for the test to deliver."""
    held = []
    page.route(url, lambda route: held.append((route, route.fetch())))
    return held


def test_rotating_the_signed_in_key_shows_its_secret_after_a_slow_reply(sign_in, expect, server):
    key = server.new_key(scopes=["admin"])
    console = sign_in(key)
    page = console.page
    console.visit("Keys")
    held = hold_reply(page, "**/rotate")
    console.press(f"Rotate {key['name']}")
    page.get_by_label("The old secret stops working").select_option("At once")
    console.press("Rotate")
    page.wait_for_timeout(3000)  # More than a round of polls.
    route, response = held[0]
    route.fulfill(response=response)
    expect(page.locator("pre").first).to_have_text(response.json()["secret"], timeout=15_000)
    console.press("Done")
    page.reload()
    expect(console.row(key["name"])).to_be_visible()


def test_a_secret_is_shown_even_if_its_page_was_left(console, expect):
    page = console.page
    console.visit("Keys")
    held = hold_reply(page, "**/keys")
    console.press("New key")
    page.get_by_label("Name", exact=True).fill("late")
    with page.expect_request("**/keys"):
        console.press("Create key")
    page.keyboard.press("Escape")
    console.visit("Audit")
    wait_for(lambda: page.wait_for_timeout(20) or held)
    route, response = held[0]
    route.fulfill(response=response)
    expect(page.locator("pre").first).to_have_text(response.json()["secret"], timeout=15_000)


def test_an_expired_key_is_not_rotated(console, expect, server):
    soon = datetime.now(UTC) + timedelta(seconds=2)
    key = server.new_key(expires_at=soon.isoformat())
    wait_for(lambda: datetime.now(UTC) > soon)
    console.visit("Keys")
    console.press(f"Rotate {key['name']}")
    dialog = console.page.get_by_role("dialog")
    expect(dialog).to_contain_text("Edit it to expire later first.", timeout=15_000)
    expect(dialog.get_by_role("button")).to_have_text(["Done"])


@pytest.mark.parametrize("models", ["default", "not-yet\ntiny"])
def test_a_keys_own_snippet_works(console, server, models):
    page = console.page
    console.visit("Keys")
    console.press("New key")
    page.get_by_label("Name", exact=True).fill(models.split()[0])
    page.get_by_label("Models, one on a line").fill(models)
    if "not-yet" in models:
        page.get_by_label("Allow it anyway").check(timeout=15_000)
    console.press("Create key")
    assert snippet_reply(console)["usage"]["completion_tokens"] == 2


def test_real_models_are_offered_and_an_unknown_one_must_be_confirmed(console, expect, server):
    page = console.page
    server.admin.put("/aliases/gpt-4o", json={"model": "tiny"}).raise_for_status()
    console.visit("Keys")
    console.press("New key")
    offers = page.get_by_role("group", name="Allow").get_by_role("button")
    expect(offers).to_have_text(["tiny", "gpt-4o"], timeout=15_000)
    page.get_by_label("Name", exact=True).fill("misspelt")
    page.get_by_label("Models, one on a line").fill("tinny")
    console.sees("Nothing that is served here is named “tinny”.")
    console.press("Create key")
    expect(page.get_by_label("Allow it anyway")).to_be_focused()
    assert server.get("/keys", name="misspelt")["data"] == []
    page.keyboard.press("Space")
    console.press("Create key")
    console.sees("This key can use no model yet.")
    assert server.get("/keys", name="misspelt")["data"][0]["models"] == ["tinny"]


def test_audit_finds_a_keys_changes_by_its_name(console, expect, server):
    page = console.page
    key = server.new_key(name="audited", max_concurrent=2)
    console.visit("Keys")
    console.press("Edit audited")
    page.get_by_label("Requests at once").fill("3")
    console.press("Save")
    expect(console.row("audited")).to_contain_text("3 at once")
    console.press("Edit audited")
    console.press("Save")
    expect(page.locator("dialog")).to_have_count(0)
    server.admin.post(f"/keys/{key['id']}/rotate").raise_for_status()
    console.visit("Audit")
    page.get_by_label("Actor, action or target").fill("audited")
    rows = page.get_by_role("row").filter(has_text=f"audited {key['id']}")
    actions = ["key.rotate", re.compile("key.update.*max_concurrent: 2 → 3", re.S), "key.create"]
    expect(rows).to_contain_text(actions, timeout=15_000)
    expect(rows).to_have_count(3)


def test_a_row_shows_its_state_and_keeps_its_buttons_in_sight(console, expect, server):
    limits = {"requests_per_minute": 100_000, "tokens_per_minute": 10**7, "token_budget": 100}
    scopes = ["inference", "adapters", "weights", "metrics"]
    key = server.new_key(scopes=scopes, tenant="customer-support", models=["tiny"], **limits)
    assert [server.generate(key, 60).status_code for _ in range(2)] == [200, 429]
    server.admin.post(f"/keys/{key['id']}/rotate", json={"grace_seconds": 3600}).raise_for_status()
    console.visit("Keys")
    row = console.row(key["name"])
    expect(row.get_by_role("button", name="Revoke")).to_be_in_viewport(ratio=1, timeout=15_000)
    table = console.page.get_by_role("region", name="Keys")
    assert table.evaluate("table => table.scrollWidth <= table.clientWidth")
    for text in "The old secret works until", "Only tiny", "63 of 100", "Refusing requests":
        expect(row).to_contain_text(text, timeout=15_000)
    console.page.set_viewport_size({"width": 900, "height": 800})
    expect(row.get_by_role("button", name="Revoke")).to_be_in_viewport(ratio=1)


def test_a_change_of_scopes_reaches_the_open_page(sign_in, expect, server):
    key = server.new_key(scopes=["metrics"])
    console = sign_in(key)
    links = console.page.get_by_role("navigation", name="Console").get_by_role("link")
    console.visit("Requests")
    server.admin.patch(f"/keys/{key['id']}", json={"scopes": ["inference"]}).raise_for_status()
    expect(links).to_have_text(["Playground", "My limits"], timeout=15_000)
    console.page.wait_for_timeout(1000)  # For the calls that were already on their way.
    num_errors = len(console.errors)
    console.page.wait_for_timeout(4500)
    assert len(console.errors) == num_errors
    assert num_refusals(server, actor=key["id"]) <= 4  # One round of the page's polls.
    server.admin.patch(f"/keys/{key['id']}", json={"scopes": ["weights"]}).raise_for_status()
    expect(links).to_have_text(["Weights", "Profiles and cache", "My limits"])
