"""What the console's forms, dialogs and lists say."""

import json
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


@pytest.mark.parametrize(
    ("label", "buttons", "text", "error"),
    [
        ("Tenant", ["Flush…", "Flush"], "nobody", "No tenant is named “nobody”."),
        ("Steps to record", ["Start a profile"], "1e15", re.compile("^Steps to record must be at")),
    ],
)
def test_a_form_on_a_page_has_its_errors_beside_its_fields(
    console, expect, label, buttons, text, error
):
    console.visit("Profiles and cache")
    field = console.page.get_by_label(label, exact=True)
    field.fill(text)
    for button in buttons:
        console.press(button)
    expect(field).to_have_accessible_description(error)
    expect(field).to_be_focused()


def test_a_dialog_that_cancels_a_batch_has_no_other_cancel(console, expect, server):
    server.admin.post("/generation/pause")
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    file = server.openai.files.create(file=("a.jsonl", json.dumps(row).encode()), purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint=row["url"], completion_window="24h"
    )
    console.visit("Batches")
    expect(console.row(batch.id)).to_contain_text("api-key (key_")  # Its name alone may be reused.
    console.press(f"Cancel {batch.id}")
    buttons = console.page.get_by_role("dialog").get_by_role("button")
    expect(buttons).to_have_text(["Let it run", "Cancel the batch"])
    console.press("Cancel the batch")
    server.admin.post("/generation/resume")


def test_a_models_prices_are_set_shown_and_cleared(console, expect, server):
    def save(*prices):
        for label, price in zip(["Input", "Cached input", "Output"], prices, strict=True):
            console.page.get_by_label(label, exact=True).fill(price)
        console.press("Save")

    def refuses(label, error):
        field = console.page.get_by_label(label, exact=True)
        expect(field).to_have_accessible_description(f"{label} {error}.")

    console.visit("Models")
    console.press("Edit tiny")
    console.sees(f"Prices, in {server.get('/me')['currency']} for a million tokens")
    save("0.15", "", "")
    refuses("Output", "cannot be empty")
    save("0,15", "", "1")
    refuses("Input", "must be a number")
    save("0.15", "0.0000001", "1")
    refuses("Cached input", "can have at most 6 decimal places")
    save("0.15", "", "123456789.000001")
    expect(console.row("tiny").first).to_contain_text("0.15 in123456789.000001 out")
    prices = {"input": "0.15", "cached_input": None, "output": "123456789.000001"}
    assert server.get("/models/tiny")["prices"] == prices
    console.press("Edit tiny")
    expect(console.page.get_by_label("Input", exact=True)).to_have_value("0.15")
    save("", "", "")
    expect(console.row("tiny").first).not_to_contain_text("0.15")
    assert server.get("/models/tiny")["prices"] is None
