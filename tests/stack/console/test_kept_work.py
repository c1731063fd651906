"""What the first-run guide and the Playground keep. The guide's tests need an unused server."""

import re

import pytest

pytestmark = [pytest.mark.stack, pytest.mark.long]


def say(console, text):
    console.page.get_by_label("Message", exact=True).fill(text)
    console.page.keyboard.press("Enter")


def chat(console, text):
    console.visit("Playground")
    console.page.get_by_label("Max tokens").fill("4")
    say(console, text)
    console.sees(re.compile(r"tokens in, \d out"))


def sign_in_again(console, server):
    console.press("Sign out")
    console.page.get_by_label("API key").fill(server.admin_key)
    console.page.keyboard.press("Enter")


def stored(console):
    return console.page.evaluate("JSON.stringify([{...sessionStorage}, {...localStorage}])")


def test_the_guide_outlasts_a_playground_message(console, server):
    console.sees("Get started")
    chat(console, "Hello")
    assert server.get("/usage", group_by="none")["data"][0]["requests"] == 1
    sign_in_again(console, server)
    console.visit("Overview")
    console.sees("Waiting for the first request")


def test_the_guide_stays_hidden(console, expect, server):
    console.press("Hide")
    for leave in lambda: console.visit("Keys"), lambda: sign_in_again(console, server):
        leave()
        console.visit("Overview")
        with console.page.expect_response("**/latency"):  # A later poll: all has been drawn.
            console.sees("Nodes")
        with console.page.expect_response("**/latency"):
            pass
        assert console.page.get_by_text("Get started").count() == 0


def test_the_guide_keeps_its_place_and_its_key_until_sign_out(console, expect, server):
    page = console.page
    console.press("Create key")
    console.sees("Bearer sk-")
    secret = re.search(r"Bearer ([^']+)", page.locator("pre").inner_text())[1]
    console.visit("Keys")
    console.visit("Overview")
    console.sees(secret)
    assert server.generate({"secret": secret}).status_code == 200
    page.reload()
    console.sees(secret)
    console.sees("It has arrived, and used 8 tokens")
    console.press("Sign out")
    console.sees("Sign in")
    assert secret not in stored(console)


def test_a_chat_outlasts_comparing_and_leaving_but_not_sign_out(console, expect, server):
    page = console.page
    chat(console, "A private word")
    thread = page.get_by_role("log").first
    text = thread.text_content()
    console.press("Compare two")
    expect(page.get_by_role("log")).to_have_text([text, "Send a message."])
    page.get_by_label("Message", exact=True).fill("A draft")
    console.visit("Keys")
    console.visit("Playground")
    expect(thread).to_have_text(text)
    page.reload()
    expect(page.get_by_role("log")).to_have_text([text, "Send a message."])
    expect(page.get_by_label("Message", exact=True)).to_have_value("A draft")
    with page.expect_request("**/chat/completions") as sent:
        console.press("Send")
    body = sent.value.post_data_json
    assert (body["messages"][0]["content"], body["max_tokens"]) == ("A private word", 4)
    sign_in_again(console, server)
    expect(page.get_by_role("log")).to_have_text(["Send a message."])
    assert "private" not in stored(console)


@pytest.mark.parametrize(
    ("label", "text", "error"),
    [
        ("Model", "nothing", None),
        ("Max tokens", "1e19", "^Max tokens must be"),
        ("Chat with another key", "wrong", r"^The API key is wrong, expired or revoked\.$"),
    ],
)
def test_a_refused_message_can_be_sent_again(console, expect, label, text, error):
    page = console.page
    console.visit("Playground")
    page.get_by_label("Max tokens").fill("4")
    field = page.get_by_label(label, exact=True)
    before = field.input_value()
    field.fill(text)
    say(console, "A long question")
    expect(page.get_by_role("log").get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_have_value("A long question")
    if error:
        expect(field).to_have_accessible_description(re.compile(error))
    field.fill(before)
    console.press("Send")
    console.sees(re.compile(r"tokens in, \d out"))
    expect(page.locator(".thread .user")).to_have_text(["A long question"])
    expect(page.get_by_role("alert")).to_have_count(0)
