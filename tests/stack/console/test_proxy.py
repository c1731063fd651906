"""The console and `--public-url` behind nginx, which serves each port under a path."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.adapters import CONFIG, WEIGHTS, save_adapter
from tests.support.nginx import nginx
from tests.support.server import Server, free_port, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long]


@pytest.fixture(scope="module")
def proxy():
    port = free_port()
    return SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def server(endless, proxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with (
        Server(endless, folder, "--public-url", f"{proxy.url}/llm/") as server,
        nginx(folder, proxy.port, {"/llm": server.url, "/ops": server.admin_url}) as proxy.log,
    ):
        server.admin_url = f"{proxy.url}/ops/"  # Where the browser goes.
        yield server


def test_the_snippets_go_through_the_proxy(console, proxy):
    console.press("Create key")
    console.sees(f"curl {proxy.url}/llm/v1/chat/completions")
    snippet = console.page.locator("pre")
    curl = snippet.inner_text().replace('"}]', '"}],"max_tokens":4')
    assert json.loads(subprocess.check_output(["bash", "-c", curl]))["choices"]
    console.sees("It has arrived")
    console.press("Python")
    python = snippet.inner_text().replace('"}]', '"}],max_tokens=4')
    assert b"ChatCompletion(" in subprocess.check_output([sys.executable, "-c", python])
    line = '"POST /llm/v1/chat/completions HTTP/1.1" 200'
    wait_for(lambda: proxy.log.read_text().count(line) == 2)


def test_each_page_stays_under_the_proxys_path(console, server):
    console.check_each_page()
    assert console.errors == []
    assert all(url.startswith(server.admin_url) for url in console.urls)


def test_a_chat_streams_and_stops_through_the_proxy(console, expect, server):
    page = console.page
    console.visit("Playground")
    page.get_by_label("Max tokens").fill("100000")
    page.route(  # So that only Stop can end it.
        "**/chat/completions",
        lambda route: route.continue_(
            post_data=route.request.post_data_json | {"ignore_eos": True}
        ),
    )
    page.get_by_label("Message", exact=True).fill("Hello")
    console.press("Send")
    expect(page.locator(".thread div > p")).to_have_text(re.compile(".{20}", re.DOTALL))
    server.await_running(1)
    console.press("Stop")
    server.wait_until_idle()
    console.sees("Stopped")


def test_an_upload_passes_or_is_refused_by_the_proxys_limit(console, endless, tmp_path):
    page = console.page
    large = tmp_path / "large.zip"
    large.write_bytes(os.urandom(2**20 + 1))  # Over nginx's default limit.
    adapter = save_adapter(endless, tmp_path / "small")
    console.visit("Adapters")
    console.press("Add an adapter")
    page.get_by_label("Name", exact=True).fill("team/tuned")
    for files, outcome in (
        ([large], "A proxy refuses uploads of this size"),
        ([adapter / CONFIG, adapter / WEIGHTS], "is ready, as version 1"),
    ):
        page.get_by_label("Drop files here").set_input_files(files)
        console.press("Add")
        console.sees(outcome)
