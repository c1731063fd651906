"""What the console's forms, dialogs and lists say."""

import re

import pytest

pytestmark = [pytest.mark.stack, pytest.mark.long]


@pytest.mark.parametrize(
    ("label", "text", "error"),
    [
        ("Requests a minute", "0", "Requests a minute must be at least 1."),
        ("Share of the GPU", "-1", "Share of the GPU must be"),
        ("Name", "taken", "A key is already named “taken”."),
    ],
)
def test_an_error_stands_beside_its_field_until_that_is_edited(
    console, expect, server, label, text, error
):
    server.admin.post("/keys", json={"name": "taken"})
    console.visit("Keys")
    console.press("New key")
    dialog = console.page.get_by_role("dialog")
    dialog.get_by_label("Name", exact=True).fill("free")
    field = dialog.get_by_label(label, exact=True)
    field.evaluate("field => field.removeAttribute('min')")  # Or the browser would object first.
    field.fill(text)
    console.press("Create key")
    expect(field).to_have_accessible_description(re.compile(f"^{error}"))
    expect(field).to_be_focused()
    expect(dialog.get_by_role("alert")).to_have_count(1)
    field.fill("2")
    expect(dialog.get_by_role("alert")).to_have_count(0)


def test_a_refusal_is_shown_after_its_dialog_has_closed(console, expect):
    page = console.page
    held = []
    page.route("**/aliases/late", lambda route: held.append(route))
    console.visit("Models")
    console.press("New alias")
    page.get_by_label("Alias", exact=True).fill("late")
    page.get_by_label("Model or adapter").fill("nothing")
    with page.expect_request("**/aliases/late"):
        console.press("Create alias")
    expect(page.get_by_role("dialog").get_by_role("button")).to_have_text(["Close", "Working…"])
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("New alias: Model: “nothing”")
    console.press("Dismiss")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_emptied_last_page_goes_back(console, expect, server):
    for number in range(26):
        server.admin.put(f"/aliases/alias-{number}", json={"model": "tiny"}).raise_for_status()
    console.visit("Models")
    console.press("Next")
    console.press("Delete alias-0")
    console.press("Delete")
    expect(console.page.get_by_label("Delete alias-25")).to_be_visible()
    expect(console.page.get_by_text("No aliases yet")).to_have_count(0)


def test_times_name_their_zone(console, expect, server):
    server.new_key()
    stamp = re.compile(r"\d\d:\d\d:\d\d GMT\+9")
    console.visit("Audit")
    expect(console.row("key.create").first).to_contain_text(stamp)
    console.visit("Weights")
    expect(console.page.locator("time").first).to_have_attribute("title", stamp)
