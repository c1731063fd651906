"""Activating weights in the console: what is pending, withdrawing it, and pauses."""

import pytest

from tests.support.server import endless_body, send_and_hold, wait_for
from tests.support.weights import FROM_DISK, perturbed, probe

pytestmark = [pytest.mark.stack, pytest.mark.long]


@pytest.fixture(scope="module")
def versions(server, endless):
    for seed, name in enumerate(["tuned", "damaged"]):
        folder = perturbed(endless, server.data / name, seed)
        server.create("/weight-versions", version=name, model_path=str(folder))
    perturbed(endless, server.data / "damaged", 9)


@pytest.fixture(autouse=True)
def first_weights(server, versions):
    server.admin.post("/generation/resume")
    server.admin.post("/weight-versions/default/activate").raise_for_status()


@pytest.fixture
def long_request(server):
    with send_and_hold(server, endless_body()) as connection:
        server.await_running(1)
        yield connection
    server.wait_until_idle()


def activate(console, version):
    console.press(f"Activate {version}")
    console.press("Activate")


def pause(console):
    console.visit("Weights")
    console.press("Pause generation")
    console.press("Pause")
    console.sees("Generation is paused, and requests wait")


def resume(console, expect):
    console.press("Resume generation")
    console.press("Resume")
    expect(console.page.locator("dialog")).to_have_count(0)
    console.sees("Pause generation")


def test_cancel_withdraws_an_activation_that_waits(console, expect, server, long_request):
    console.visit("Weights")
    activate(console, "tuned")
    expect(console.page.get_by_role("dialog")).to_contain_text("New requests are held")
    console.press("Cancel")
    console.sees("You have withdrawn the version “tuned”")
    expect(console.page.get_by_role("heading", level=1)).to_be_focused()  # Its button had gone.
    assert probe(server)[0] == "default"  # It is not held, though the long request still runs.
    long_request.close()
    server.wait_until_idle()
    assert probe(server)[0] == "default"
    expect(console.page.get_by_role("alert")).to_have_count(0)


def test_cancel_withdraws_an_activation_that_is_still_on_the_link(
    console, expect, server, long_request
):
    page = console.page
    held = []
    page.route("**/activate", lambda route: held.append(route))
    console.visit("Weights")
    activate(console, "tuned")
    wait_for(lambda: page.title() and held)  # A call lets Playwright deliver its events.
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    held[0].continue_()
    console.sees("You have withdrawn the version “tuned”")
    assert probe(server)[0] == "default"


def test_anothers_pending_version_is_shown_and_withdrawn(console, expect, server, long_request):
    server.admin.post("/weight-versions/tuned/activate?wait=false").raise_for_status()
    console.visit("Weights")
    console.sees("The version “tuned” is pending until the running requests finish")
    expect(console.row("tuned")).to_contain_text("Pending")
    console.press("Withdraw")
    console.press("Withdraw")
    expect(console.page.get_by_label("Activate tuned")).to_be_visible()
    assert probe(server)[0] == "default"


def test_a_staged_version_is_shown_and_withdrawn(console, expect, server):
    pause(console)
    activate(console, "tuned")
    expect(console.page.locator("dialog")).to_have_count(0)
    console.sees("The version “tuned” is staged")
    console.press("Withdraw")
    console.press("Withdraw")
    expect(console.page.locator("dialog")).to_have_count(0)
    assert server.get("/generation")["paused"]
    resume(console, expect)
    expect(console.page.get_by_role("alert")).to_have_count(0)
    assert probe(server)[0] == "default"


@pytest.mark.parametrize("version", ["default", "tuned"])
def test_a_pause_ends_well_after_a_refused_version(console, expect, server, version):
    pause(console)
    activate(console, "damaged")
    console.sees("Its files have changed since it was made")
    console.press("Cancel")
    if version != "default":
        activate(console, version)
    expect(console.page.locator("dialog")).to_have_count(0)
    resume(console, expect)
    expect(console.page.get_by_role("alert")).to_have_count(0)
    assert probe(server)[0] == version


def test_resume_says_that_it_has_resumed_without_a_trainers_update(console, expect, server):
    pause(console)
    body = {"model_path": str(server.data / "none")}
    assert server.http.post(FROM_DISK, json=body, headers=server.admin.headers).status_code == 400
    resume(console, expect)
    console.sees("Generation goes on with the version “default”. The update was dropped")


def test_a_request_is_shown_as_paused_during_a_pause(console, expect, server, long_request):
    wait_for(lambda: server.get("/requests")["data"][0]["completion_tokens"])
    pause(console)
    console.visit("Requests")
    row = console.page.get_by_role("region", name="Live requests").get_by_role("row").last
    expect(row).to_contain_text("Paused")
    console.visit("Overview")
    expect(console.page.locator(".stats")).to_contain_text("Paused1")
    server.admin.post("/generation/resume")
    console.visit("Requests")
    expect(row).to_contain_text("Running")
