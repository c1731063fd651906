"""A browser for each file here, and a signed-in page for each test. A file may set `server`."""

import re

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with Server(endless, folder, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Playwright is installed only for these tests."""
    from tests.support.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def expect(browser):
    from tests.support.browser import expect

    return expect


@pytest.fixture
def console(browser, server):
    from tests.support.browser import Console

    options = {"viewport": {"width": 1280, "height": 800}, "timezone_id": "Asia/Tokyo"}
    console = Console(browser, server, server.admin_key, **options)
    yield console
    console.page.close()
    # The browser logs each call that is refused.
    assert [error for error in console.errors if not re.search(r"status of 4\d\d", error)] == []
