"""The console in a real browser, against a real appliance."""

import gzip
import json
import re
import subprocess
import sys

import pytest

from tests.support.adapters import CONFIG, WEIGHTS, save_adapter
from tests.support.server import Server, bearer, endless_body, read_to_end, send_and_hold
from tests.support.weights import perturbed

pytestmark = pytest.mark.stack
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    flags = "--served-model-name", "tiny", "--grafana-url", "http://localhost:3000"
    with Server(endless, tmp_path_factory.mktemp("console"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def ui():
    """Playwright is installed only for these tests."""
    from tests.support import browser

    with browser.chromium() as chromium:
        yield browser.expect, lambda *args, **more: browser.Console(chromium, *args, **more)


@pytest.fixture
def console(ui, server):
    console = ui[1](server, server.admin_key)
    yield console
    console.page.close()
    assert console.errors == []
    assert all(url.removeprefix("blob:").startswith(server.admin_url) for url in console.urls)


def run_snippet(console, program):
    text = console.page.locator("pre").last.inner_text()
    text = text.replace(
        '"Hello!"}]', '"Hello!"}],"max_tokens":4' if "curl" in text else '"Hello!"}],max_tokens=4'
    )
    return subprocess.run([*program, "-c", text], capture_output=True, text=True, check=True).stdout


def test_a_first_run_leads_to_a_first_reply(console):
    console.press("Create key")
    console.sees("Waiting for the first request")
    console.sees("Authorization: Bearer sk-")
    assert json.loads(run_snippet(console, ["bash"]))["usage"]["completion_tokens"] > 0
    console.sees("It has arrived")
    console.press("Python")
    assert "ChatCompletion(" in run_snippet(console, [sys.executable])


def test_a_key_from_its_making_to_its_end(ui, console, server, endless, tmp_path):
    (expect, _) = ui
    page = console.page
    console.visit("Keys")
    console.press("New key")
    page.get_by_label("Name", exact=True).fill(HOSTILE)
    page.get_by_label("Token budget").fill("5000")
    console.press("Create key")
    console.sees("cannot be shown again")
    key = {"secret": page.locator("pre").first.inner_text()}
    assert console.serious_findings() == []
    console.press("Done")
    expect(console.row(HOSTILE)).to_contain_text("0 of 5K")
    expect(page.locator("dialog")).to_have_count(0)  # Its close event comes in a later task.
    assert key["secret"] not in page.content()

    console.visit("Adapters")
    adapter = save_adapter(endless, tmp_path, strength=1.0, target_modules="all-linear")
    console.press("Add an adapter")
    page.get_by_label("Name", exact=True).fill("<b>tuned")
    page.get_by_label("Drop files here").set_input_files([adapter / CONFIG, adapter / WEIGHTS])
    console.press("Add")
    console.sees("is ready, as version 1")
    page.get_by_label("Pin <b>tuned").click()
    expect(console.row("<b>tuned")).to_contain_text("Device")

    console.visit("Profiles and cache")
    page.get_by_label("Steps to record").fill("")
    console.press("Start a profile")
    console.sees("It records while requests run")

    console.visit("Playground")
    console.press("Compare two")
    page.get_by_label("Second model", exact=True).fill("<b>tuned")
    page.get_by_label("Chat with another key").fill(key["secret"])
    page.get_by_label("Max tokens").fill("12")
    page.get_by_label("Message", exact=True).fill(HOSTILE)
    page.keyboard.press("Enter")
    expect(page.get_by_text(re.compile(r"\d+ tokens in, 12 out · first after"))).to_have_count(2)
    chat = {"messages": [{"role": "user", "content": HOSTILE}], "temperature": 0, "max_tokens": 12}
    replies = [server.post("/v1/chat/completions", model=m, **chat) for m in ("tiny", "<b>tuned")]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert page.locator(".thread div > p").all_text_contents() == texts and len(set(texts)) == 2

    console.visit("Profiles and cache")
    console.press("Stop")
    console.sees("The device was idle for")
    with page.expect_download() as saving:
        console.press("Download")
    assert json.loads(gzip.decompress(saving.value.path().read_bytes()))["traceEvents"]

    console.visit("Usage")
    page.get_by_label("By", exact=True).select_option("Key")
    prompt_tokens = 2 * replies[0]["usage"]["prompt_tokens"]
    name = HOSTILE + server.get("/keys", name=HOSTILE)["data"][0]["id"]
    expect(console.row(HOSTILE).get_by_role("cell")).to_have_text(
        [name, "2", str(prompt_tokens), "0", "24", str(prompt_tokens + 24), "0.00"]
    )
    with page.expect_download() as saving:
        console.press("Download CSV")
    assert saving.value.path().read_text().count(HOSTILE) == 4  # Key and tenant, of two models.

    console.visit("Keys")
    console.press(f"Edit {HOSTILE}")
    page.get_by_label("Token budget").fill("")
    page.get_by_label("Requests at once").fill("3")
    console.press("Save")
    expect(console.row(HOSTILE)).to_contain_text("No budget3 at once")
    console.press(f"Rotate {HOSTILE}")
    page.get_by_label("The old secret stops working").select_option("At once")
    console.press("Rotate")
    console.sees("cannot be shown again")
    rotated = {"secret": page.locator("pre").first.inner_text()}
    assert [server.generate(one).status_code for one in (key, rotated)] == [401, 200]
    page.keyboard.press("Escape")
    console.press(f"Revoke {HOSTILE}")
    expect(page.get_by_role("dialog")).to_contain_text(f"Revoke the key “{HOSTILE}”?")
    assert server.generate(rotated).status_code == 200
    console.press("Revoke")
    expect(console.row(HOSTILE)).to_have_count(0)
    assert server.generate(rotated).status_code == 401

    console.visit("Audit")
    page.get_by_label("Actor, action or target").fill("key.revoke")
    expect(page.get_by_role("row")).to_have_count(2)
    assert page.locator("img").count() == 1  # The logo.


def test_weights_requests_batches_and_the_cache(ui, console, server, endless):
    (expect, _) = ui
    page = console.page
    tuned = perturbed(endless, server.data / "tuned", 0)
    server.create("/weight-versions", version="step/1", model_path=str(tuned))
    console.visit("Weights")
    expect(page.get_by_label("Model", exact=True)).to_have_count(0)  # There is only one.
    console.press("Activate default")
    console.press("Activate")
    expect(console.row("default")).to_contain_text("Active")
    console.press("Pause generation")
    console.press("Pause")
    console.sees("Generation is paused, and requests wait")

    key = server.new_key(name="patient")
    waiting = send_and_hold(server, endless_body(), key["secret"])
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    files = {"file": ("rows.jsonl", json.dumps(row))}
    headers = bearer(key["secret"])
    file = server.http.post(
        "/v1/files", files=files, data={"purpose": "batch"}, headers=headers
    ).json()
    new = {"input_file_id": file["id"], "endpoint": row["url"], "completion_window": "24h"}
    batch = server.http.post("/v1/batches", json=new, headers=headers).json()
    console.visit("Batches")
    expect(console.row("patient")).to_contain_text("0 of 1 rows")
    console.press(f"Cancel {batch['id']}")
    console.press("Cancel the batch")
    expect(console.row("patient")).to_contain_text("Cancel")

    console.visit("Requests")
    console.row("/generate").filter(has_text="Queued").get_by_role("button").click()
    console.press("Abort")
    assert '"abort"' in read_to_end(waiting)
    console.visit("Weights")
    console.press("Resume generation")
    console.press("Resume")
    console.sees("Pause generation")

    server.generate(key, 40)
    console.visit("Profiles and cache")
    page.get_by_label("Tenant").fill(key["id"])
    console.press("Flush…")
    console.press("Flush")
    console.sees("42 tokens freed")


@pytest.mark.parametrize(("theme", "width"), [("light", 1360), ("dark", 380)])
def test_each_page_is_accessible_and_fits(ui, server, theme, width):
    console = ui[1](
        server, server.admin_key, color_scheme=theme, viewport={"width": width, "height": 800}
    )
    console.check_each_page()
    assert console.errors == []
    console.page.close()


def test_the_keyboard_alone_makes_a_key_and_backs_out_of_revoking_it(ui, console, server):
    (expect, _) = ui
    page = console.page
    console.sees("Overview")

    def reach(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            focused = page.evaluate(
                "document.activeElement.ariaLabel ?? document.activeElement.innerText"
            )
            if focused == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"{name} is out of reach")

    reach("Keys")
    expect(page.get_by_role("heading", name="Keys")).to_be_focused()
    reach("New key")
    page.keyboard.type("typed\n")
    console.sees("cannot be shown again")
    page.keyboard.press("Escape")
    expect(console.row("typed")).to_be_visible()
    reach("Revoke typed")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Revoke typed")).to_be_focused()
    assert server.get("/keys", name="typed")["data"]


def test_a_metrics_key_only_looks_and_learns_of_an_outage_and_of_its_end(ui, server):
    (expect, open_console) = ui
    key = server.new_key(scopes=["metrics"])
    console = open_console(server, key["secret"])
    page = console.page
    titles = ["Overview", "Models", "Usage", "Statement", "Requests", "Batches", "My limits"]
    expect(page.get_by_role("navigation", name="Console").get_by_role("link")).to_have_text(titles)
    with send_and_hold(server, endless_body()):
        for title in titles:
            console.visit(title)
            assert set(page.get_by_role("main").get_by_role("button").all_inner_texts()) <= {
                "Download CSV"
            }
    assert console.errors == []

    page.context.set_offline(True)
    console.sees("The appliance is unreachable")
    page.context.set_offline(False)
    expect(page.get_by_text("The appliance is unreachable")).to_have_count(0)
    server.admin.delete(f"/keys/{key['id']}")
    console.sees("That key no longer works")
    page.get_by_label("API key").fill("wrong")
    console.press("Sign in")
    console.sees("The API key is wrong")
    assert console.serious_findings() == []
    page.close()
