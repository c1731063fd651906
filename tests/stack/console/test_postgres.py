"""The console of an appliance whose database is PostgreSQL."""

import re

import pytest

from tests.support.adapters import CONFIG, WEIGHTS, save_adapter
from tests.support.postgres import Postgres
from tests.support.server import Server
from tests.support.weights import perturbed, probe

pytestmark = [pytest.mark.stack, pytest.mark.long]
NAME = "Équipe 100%_a"


@pytest.fixture(scope="module")
def own_postgres():
    """One that a test may stop."""
    with Postgres() as postgres:
        yield postgres


@pytest.fixture(scope="module")
def server(tiny, own_postgres, tmp_path_factory):
    flags = "--database-url", own_postgres.new_database(), "--served-model-name", "tiny"
    with Server(tiny, tmp_path_factory.mktemp("console"), *flags) as server:
        yield server


def test_a_key_is_made_used_and_found_in_usage_and_audit(console, expect, server):
    page = console.page
    server.new_key(name="Équipe 1000 a")  # The search must not take % and _ for wildcards.
    page.get_by_label("The application's name").fill(NAME)
    console.press("Create key")
    console.sees("Bearer sk-")
    secret = re.search(r"Bearer ([^']+)", page.locator("pre").inner_text())[1]
    assert server.generate({"secret": secret}, 70, 7).status_code == 200
    console.sees("It has arrived, and used 77 tokens")
    console.visit("Keys")
    page.get_by_label("Search keys").fill("100%_A")
    expect(console.row("Équipe")).to_have_text([re.compile(NAME)])
    console.visit("Usage")
    expect(console.row(NAME).get_by_role("cell")).to_contain_text([NAME, "1", "70", "7"])
    with page.expect_download() as saving:
        console.press("Download CSV")
    assert NAME in saving.value.path().read_text()
    console.visit("Audit")
    page.get_by_role("searchbox").fill("100%_A")
    expect(console.row("key.create")).to_have_count(1)


def test_adapters_and_weights_go_back_a_version(console, expect, server, tiny, tmp_path):
    page = console.page
    adapter = save_adapter(tiny, server.data / "first", 0)
    server.create("/adapters", name=NAME, source=str(adapter))
    adapter = save_adapter(tiny, tmp_path, 1)
    console.visit("Adapters")
    console.press(f"Versions of {NAME}")
    console.press("Add a version")
    page.get_by_label("Drop files here").set_input_files([adapter / CONFIG, adapter / WEIGHTS])
    console.press("Add")
    expect(console.row(NAME)).to_contain_text("upload")
    console.press(f"Versions of {NAME}")
    console.press("Serve version 1")
    console.press("Serve it")
    expect(console.row(NAME)).to_contain_text(str(server.data / "first"))

    tuned = perturbed(tiny, server.data / "tuned", 0)
    server.create("/weight-versions", version="tuned", model_path=str(tuned))
    console.visit("Weights")
    console.press("Activate default")
    console.press("Activate")
    expect(console.row("default")).to_contain_text("Active")
    assert probe(server)[0] == "default"


def test_each_page_loads(console):
    console.check_each_page()
    assert console.errors == []


def test_an_open_page_says_that_the_database_is_down_and_recovers(console, expect, own_postgres):
    page = console.page
    console.sees("Nodes")
    own_postgres.stop()
    try:
        console.sees("The database is down")
        console.visit("Keys")
        expect(page.get_by_role("alert")).to_contain_text("database")
    finally:
        own_postgres.start()
    expect(page.get_by_role("row").nth(1)).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    console.errors[:] = [error for error in console.errors if "status of 503" not in error]
