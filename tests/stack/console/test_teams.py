"""Teams in the console: an admin's pages, a lead's and a member's, and sign-in by the provider."""

import csv
import hmac
import json
import re
import subprocess
import threading
import uuid
from base64 import b64decode, b64encode
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.adapters import CONFIG, WEIGHTS
from tests.support.oidc import ADMIN_GROUP, Provider, sign_in_page
from tests.support.server import Server, bearer, wait_for

pytestmark = pytest.mark.stack
PRICES = {"input": "1000.5", "cached_input": "100.25", "output": "3000.125"}
LEAD_PAGES = ["Teams", "Keys", "Usage", "Statement", "Audit", "Playground", "My limits"]
MEMBER_PAGES = ["Keys", "Playground", "My limits"]
COMPANY = "Sign in with your company account"


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def server(endless, provider, tmp_path_factory):
    flags = "--served-model-name", "tiny", *provider.flags
    with Server(endless, tmp_path_factory.mktemp("teams"), *flags) as server:
        server.admin.patch("/models/default", json={"prices": PRICES}).raise_for_status()
        yield server


@pytest.fixture
def webhook():
    """A receiver on loopback. It keeps each call in `calls`, and answers with `status`."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.calls.append((self.headers, body))
            self.send_response(receiver.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.calls = []
        receiver.status = 204
        receiver.url = f"http://127.0.0.1:{receiver.server_port}/alerts"
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture
def person(browser, server, provider):
    """Signs a new person in through the provider. None of their calls may get 403."""
    from tests.support.browser import Console

    consoles = []
    forbidden = []

    def sign_in(*groups, **options):
        console = Console(browser, server, None, **options)
        consoles.append(console)
        console.page.on("response", lambda reply: reply.status == 403 and forbidden.append(reply))
        login = uuid.uuid4().hex[:8]
        console.name = f"{login}@example.com"
        provider.set_account(login, list(groups))
        console.page.get_by_role("link", name=COMPANY).click()
        sign_in_page(console.page, login)
        return console

    yield sign_in
    for console in consoles:
        console.page.close()
        assert [error for error in console.errors if "status of 401" not in error] == []
    assert forbidden == []


def new_team(server, **fields):
    name = f"team-{uuid.uuid4().hex[:6]}"
    groups = {"lead_groups": [f"{name}-leads"], "member_groups": [f"{name}-members"]}
    return server.create("/tenants", name=name, **groups | fields)["name"]


def fill(console, fields):
    for label, text in fields.items():
        console.page.get_by_role("dialog").get_by_label(label).fill(text)


def make_key(console, name):
    """Makes a key on the Keys page, and returns its secret and its snippet."""
    console.visit("Keys")
    console.press("New key")
    fill(console, {"Name": name})
    console.press("Create key")
    console.sees("Authorization: Bearer")
    texts = console.page.locator("pre").all_inner_texts()
    console.press("Done")
    return texts


def links(console):
    return console.page.get_by_role("navigation", name="Console").get_by_role("link")


def signed_thresholds(webhook, secret):
    """The threshold of each alert that has arrived. Its signature must be the secret's."""
    key = b64decode(secret.removeprefix("whsec_"))
    thresholds = []
    for headers, body in list(webhook.calls):
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = b64encode(hmac.digest(key, signed, "sha256")).decode()
        assert headers["webhook-signature"] == f"v1,{signature}"
        thresholds.append(json.loads(body)["data"]["threshold"])
    return thresholds


def cost_of(usages):
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    tokens = {
        "input": sum(usage["prompt_tokens"] for usage in usages) - cached,
        "cached_input": cached,
        "output": sum(usage["completion_tokens"] for usage in usages),
    }
    return sum(count * Decimal(PRICES[name]) for name, count in tokens.items()) / 10**6


def test_a_team_from_its_budget_to_its_statement(console, expect, server, person, webhook):
    console.visit("Teams")
    console.press("New team")
    fields = {"Name": "search", "Spend limit": "1.00", "Leads' groups": "search-leads"}
    fill(console, fields | {"Webhook": webhook.url})
    console.press("Create team")
    console.sees("whsec_")
    webhook_secret = console.page.locator("pre").inner_text()
    console.press("Done")
    expect(console.row("search-leads")).to_contain_text("0.00 of 1.00 USD this month")

    lead = person("search-leads")
    secret, _ = make_key(lead, "ranker")
    usages = []

    def chat():
        messages = [{"role": "user", "content": "Hello!"}]
        body = {"model": "tiny", "messages": messages, "max_tokens": 8, "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body, headers=bearer(secret))
        if reply.is_success:
            usages.append(reply.json()["usage"])
        return reply.status_code

    while cost_of(usages) < Decimal("0.8"):
        assert webhook.calls == []
        assert chat() == 200
    wait_for(lambda: webhook.calls)
    lead.page.reload()
    lead.sees("The team “search” has reached 80% of its spend limit of 1.00 USD this month.")
    assert signed_thresholds(webhook, webhook_secret) == [0.8]

    assert [chat() for _ in range(20)][-1] == 429
    total = cost_of(usages)
    assert Decimal("0.9") < total <= 1
    wait_for(lambda: len(webhook.calls) > 1)
    lead.page.reload()
    lead.sees("The team “search” has used up its spend limit")

    assert any(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    for viewer in lead, console:
        viewer.visit("Statement")
        cost = viewer.row("ranker").locator("[data-label='Cost (USD)']")
        assert Decimal(cost.inner_text()) == total
    lead.sees(f"exactly {total.normalize()}")
    with lead.page.expect_download() as saving:
        lead.press("Download CSV")
    (line,) = csv.DictReader(saving.value.path().read_text().splitlines())
    assert (line["tenant"], line["key_name"], Decimal(line["cost"])) == ("search", "ranker", total)
    assert signed_thresholds(webhook, webhook_secret) == [0.8, 1]


@pytest.mark.long
def test_an_admin_edits_finds_and_deletes_a_team(console, expect, server, webhook):
    page = console.page
    name = "<b>r&d/eu?"
    server.create("/tenants", name=name, token_budget=10)
    key = server.new_key(tenant=name)
    console.visit("Teams")
    page.get_by_label("Search teams").fill("r&d")
    expect(page.get_by_role("region", name="Teams").get_by_role("row")).to_have_count(2)
    console.press(f"Edit {name}")
    for label, wrong, error, right in [
        ("Alerts (%", "50, 120", "^Give percentages", "57, 100"),
        ("Spend limit", "1,000", "^Spend limit must be a number", "1000.10"),
    ]:
        fill(console, {label: wrong})
        console.press("Save")
        expect(page.get_by_role("dialog").get_by_label(label)).to_have_accessible_description(
            re.compile(error)
        )
        fill(console, {label: right})
    fill(console, {"Webhook": webhook.url, "Requests at once": "3", "Members' groups": "a b\nc"})
    console.press("Save")
    console.sees("whsec_")
    assert console.serious_findings() == []
    console.press("Done")
    (team,) = server.get("/tenants", search="r&d")["data"]
    saved = [team[each] for each in ("alert_at", "spend_limit", "max_concurrent", "member_groups")]
    assert saved == [[0.57, 1], "1000.1", 3, ["a b", "c"]]

    webhook.status = 500
    server.generate(key, 3, 3).raise_for_status()
    banner = page.get_by_role("region", name="Budget alerts")
    expect(banner).to_contain_text(f"“{name}” has reached 57% of its budget of 10 tokens.")
    expect(banner).to_contain_text("did not get its 57% alert: the webhook answered 500")
    console.visit("Audit")
    banner.get_by_role("link", name=name).first.click()
    console.sees("6 of 10 tokens")
    console.press("Dismiss the alerts")
    page.reload()
    console.sees("6 of 10 tokens")
    expect(banner).to_have_count(0)

    page.get_by_role("link", name="All teams").click()
    console.press(f"Delete {name}")
    console.press("Delete")
    expect(page.get_by_role("dialog")).to_contain_text("revoke or move them")
    server.admin.delete(f"/keys/{key['id']}").raise_for_status()
    console.press("Delete")
    expect(console.row(name)).to_have_count(0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("role", "pages", "width"), [("leads", LEAD_PAGES, 1280), ("members", MEMBER_PAGES, 380)]
)
def test_each_role_has_its_pages_and_no_other(expect, server, person, role, pages, width):
    server.admin.put("/aliases/team-chat", json={"model": "tiny"}).raise_for_status()
    server.generate(server.new_key(name=f"outsider-{role}")).raise_for_status()
    team = new_team(server, models=["team-chat"], max_concurrent=4)
    console = person(f"{team}-{role}", viewport={"width": width, "height": 800})
    page = console.page
    expect(links(console)).to_have_text(pages)
    _, snippet = make_key(console, "laptop")
    snippet = snippet.replace('"Hello!"}]', '"Hello!"}],"max_tokens":2')
    assert json.loads(subprocess.check_output(["bash", "-c", snippet]))["choices"]

    console.visit("Playground")
    expect(page.get_by_label("Model", exact=True)).to_have_attribute(
        "placeholder", re.compile("^team-chat")
    )
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Message", exact=True).fill("Hi")
    console.press("Send")
    console.sees("tokens in, 3 out")
    console.visit("My limits")
    expect(console.row("tiny").locator("[data-label='Output tokens']")).to_have_text("3")
    console.check_each_page(pages)
    for address in "overview", "models", "teams?tenant=search", "statement?tenant=search", "audit":
        page.goto(f"{server.admin_url}/#{address}")
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        expect(page.get_by_text("Loading…")).to_have_count(0)
        expect(page.get_by_role("main")).not_to_contain_text(re.compile("outsider|ranker"))


@pytest.mark.long
def test_a_member_revokes_a_key_and_a_lead_all_of_a_persons(expect, server, person):
    team = new_team(server, max_concurrent=4, token_budget=1000, models=["tiny"])
    member = person(f"{team}-members")
    first, second = ({"secret": make_key(member, name)[0]} for name in ("first", "second"))
    expect(member.row("first")).to_contain_text(re.compile(r"Lapses in \d+"))
    expect(member.row("first").get_by_role("button")).to_have_text(["Revoke"])
    member.press("Revoke first")
    member.press("Revoke")
    expect(member.row("first")).to_have_count(0)
    assert [server.generate(key).status_code for key in (first, second)] == [401, 200]

    lead = person(f"{team}-leads")
    lead.visit("Keys")
    expect(lead.row("second")).to_contain_text(member.name)
    expect(lead.row("second").get_by_role("button")).to_have_text(["Edit", "Revoke"])
    lead.press("Edit second")
    for label, wrong, error, right in [
        ("Requests at once", "5", "The team allows at most 4.", "2"),
        ("Token budget", "1001", "The team allows at most 1,000.", "1000"),
        ("Models", "other", "“other” is not among the team's models.", "tiny"),
    ]:
        fill(lead, {label: wrong})
        lead.press("Save")
        expect(lead.page.get_by_label(label)).to_have_accessible_description(error)
        fill(lead, {label: right})
    lead.press("Save")
    expect(lead.row("second")).to_contain_text("2 at once")
    lead.visit("Teams")
    lead.press(f"Revoke all keys of {member.name}")
    lead.press("Revoke all")
    lead.sees("are revoked")
    assert server.generate(second).status_code == 401
    lead.visit("Audit")
    expect(lead.row("person.revoke_keys")).to_contain_text(lead.name)

    member.sees("Your session has ended.")
    member.errors.clear()
    member.page.reload()  # With the cookie of the ended session.
    expect(member.page.get_by_role("link", name=COMPANY)).to_be_visible()
    assert member.errors == []


@pytest.mark.long
def test_a_person_switches_team_and_signs_out(expect, server, person):
    led, joined = new_team(server), new_team(server)
    console = person(f"{led}-leads", f"{joined}-members")
    page = console.page
    expect(links(console)).to_have_text(LEAD_PAGES)
    console.press("Switch team")
    page.get_by_label("Team", exact=True).select_option(f"{joined} (member)")
    console.press("Switch")
    expect(links(console)).to_have_text(MEMBER_PAGES)
    make_key(console, "switched")
    assert server.get("/keys", name="switched")["data"][0]["tenant"] == joined
    console.press("Sign out")
    expect(page.get_by_role("link", name=COMPANY)).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    page.get_by_label("API key").fill(server.admin_key)
    console.press("Sign in")
    console.visit("Overview")
    assert console.errors == []


@pytest.mark.long
def test_an_admin_by_group_makes_keys_and_uploads(person):
    console = person(ADMIN_GROUP)
    page = console.page
    make_key(console, "by-person")
    console.visit("Adapters")
    console.press("Add an adapter")
    page.get_by_label("Name", exact=True).fill("empty")
    files = [{"name": n, "mimeType": "text/plain", "buffer": b"{}"} for n in (CONFIG, WEIGHTS)]
    page.get_by_label("Drop files here").set_input_files(files)
    with page.expect_response(lambda reply: reply.request.method == "POST") as answer:
        console.press("Add")
    assert answer.value.status == 202  # It has passed the check of the CSRF token.


@pytest.mark.long
def test_the_keyboard_alone_makes_a_team_and_signs_its_lead_in(console, expect, provider, webhook):
    page = console.page

    def reach(name):
        script = (
            "() => { const it = document.activeElement;"
            " return it.ariaLabel ?? (it.labels?.[0] ?? it).innerText; }"
        )
        for _ in range(60):
            if page.evaluate(script) == name:
                return
            page.keyboard.press("Tab")
        pytest.fail(f"{name} is out of reach")

    def use(name):
        reach(name)
        page.keyboard.press("Enter")

    def make(button, fields, outcome):
        use(button)
        for label, text in fields.items():
            reach(label)
            page.keyboard.type(text)
        page.keyboard.press("Enter")
        console.sees(outcome)
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name=button)).to_be_focused()

    console.sees("Overview")
    use("Teams")
    expect(page.get_by_role("heading", name="Teams")).to_be_focused()
    fields = {"Leads' groups, one on a line": "typists", "Webhook for the alerts": webhook.url}
    make("New team", {"Name": "typing"} | fields, "whsec_")
    use("Sign out")
    expect(page.get_by_role("link", name=COMPANY)).to_be_focused()
    provider.set_account("typist", ["typists"])
    page.keyboard.press("Enter")
    sign_in_page(page, "typist")
    console.sees("typing (lead)")
    use("Keys")
    expect(page.get_by_role("heading", name="Keys")).to_be_focused()
    make("New key", {"Name": "typed"}, "Authorization: Bearer")
    use("Teams")
    console.sees("Last signed in")
    use("Revoke all keys of typist@example.com")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()


@pytest.mark.long
def test_a_failed_sign_in_says_why_once(expect, person, provider):
    console = person("strangers")
    page = console.page
    expect(page.get_by_role("alert")).to_contain_text("None of your groups")
    assert console.serious_findings() == []
    with provider.down():
        page.get_by_role("link", name=COMPANY).click()
        expect(page.get_by_role("alert")).to_contain_text("not answering")
    page.reload()
    expect(page.get_by_role("link", name=COMPANY)).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
