"""The commands' HTTP clients, against small servers that record what they are sent."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from appliance.bench.client import Api, Target
from appliance.bench.run import measure
from appliance.bench.workloads import Workload
from appliance.cli.connection import CommandError
from appliance.cli.main import create_app
from tests.support.server import ROOT

EMPTY_PAGE = {"data": [], "next_cursor": None}
ADAPTER = {"name": "a", "versions": []}


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        status, body, headers = self.server.replies.pop(0)
        length = 0 if status == 413 else int(self.headers.get("Content-Length", 0))
        request = SimpleNamespace(
            path=self.path, headers=self.headers, body=self.rfile.read(length)
        )
        self.server.requests.append(request)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = handle_any

    def log_message(self, *_):
        pass


class Recorder(ThreadingHTTPServer):
    """A server that gives the replies that it was told to, in order."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = []
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def will_reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.replies.append((status, data, headers or {}))


def recorder():
    with Recorder() as server:
        yield server
        server.shutdown()


server = pytest.fixture(recorder, name="server")
other = pytest.fixture(recorder, name="other")


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A host whose data folder has both key files, and whose environment has no proxy."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("APPLIANCE_"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APPLIANCE_DATA_DIR", str(tmp_path))
    (tmp_path / "admin.key").write_text("admin-secret\n")
    (tmp_path / "api.key").write_text("api-secret\n")


def run(line, url, *more):
    words = [*line.split(), "--url", url, *map(str, more)]
    return CliRunner().invoke(create_app(), words, catch_exceptions=False)


def form_of(request):
    """The content of each part of a form, by its file's name or else its field's."""
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    form = {}
    for part in BytesParser(policy=HTTP).parsebytes(head + request.body).iter_parts():
        name = part.get_filename() or part.get_param("name", header="Content-Disposition")
        form[name] = part.get_payload(decode=True)
    return form


def finished_batch():
    counts = {"total": 1, "completed": 1, "failed": 0}
    files = {"output_file_id": "out", "error_file_id": None}
    return {"id": "b", "status": "completed", "errors": None, "request_counts": counts, **files}


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/admin/v1", "http://{}/admin"])
def test_a_url_needs_no_scheme_and_may_end_in_the_prefix(server, form):
    server.will_reply(EMPTY_PAGE)
    assert run("keys list", form.format(server.url.removeprefix("http://"))).exit_code == 0
    (request,) = server.requests
    assert request.path == "/admin/v1/keys?limit=1000"
    assert request.headers["Authorization"] == "Bearer admin-secret"


def test_an_adapter_folder_is_uploaded_with_its_fields(server, tmp_path):
    files = {"adapter_config.json": b"{}", "adapter_model.bin": bytes(range(256)) * 999}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    server.will_reply(ADAPTER)
    assert run("adapters create Größe --unpinned", server.url, tmp_path).exit_code == 0
    assert form_of(server.requests[0]) == files | {"name": "Größe".encode(), "pinned": b"false"}


def test_an_upload_that_is_refused_before_it_is_read_gets_the_servers_message(server, tmp_path):
    (tmp_path / "big.zip").write_bytes(bytes(16 << 20))
    server.will_reply({"error": {"message": "too large"}}, 413)
    with pytest.raises(CommandError, match="413: too large"):
        run("adapters create a", server.url, "big.zip")


def test_a_batch_is_uploaded_from_a_pipe_and_its_results_are_saved(server, tmp_path):
    read_end, write_end = os.pipe()
    os.write(write_end, b"rows\n")
    os.close(write_end)
    for reply in {"id": "f"}, finished_batch(), finished_batch(), b"results\n":
        server.will_reply(reply)
    done = run(f"batch run /dev/fd/{read_end} --endpoint /v1/completions -o out", server.url)
    os.close(read_end)
    assert done.exit_code == 0
    assert form_of(server.requests[0]) == {"purpose": b"batch", str(read_end): b"rows\n"}
    assert (tmp_path / "out").read_bytes() == b"results\n"


def test_a_download_that_is_cut_short_leaves_no_file_in_the_way_of_a_retry(server, tmp_path):
    server.will_reply(finished_batch())
    server.will_reply(b"half", headers={"Content-Length": 8})
    with pytest.raises(CommandError, match="lost the connection"):
        run("batch results b -o out", server.url)
    server.will_reply(finished_batch())
    server.will_reply(b"complete")
    assert run("batch results b -o out", server.url).exit_code == 0
    assert (tmp_path / "out").read_bytes() == b"complete"


def test_a_refused_download_keeps_the_file_that_it_would_replace(server, tmp_path):
    (tmp_path / "trace").write_text("earlier")
    server.will_reply({"error": {"message": "no such profile"}}, 404)
    with pytest.raises(CommandError, match="404: no such profile"):
        run("profiles trace p --output trace", server.url)
    assert (tmp_path / "trace").read_text() == "earlier"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"error": {"message": "not that key"}}, 401, "401: not that key"),
        (b"Bad \xff Gateway", 502, "502: Bad . Gateway"),
        (b"<html>Another program</html>", 200, "not JSON"),
    ],
)
def test_a_bad_reply_is_one_sentence(server, body, status, words):
    server.will_reply(body, status)
    with pytest.raises(CommandError, match=words):
        run("keys list", server.url)


@pytest.mark.parametrize("line", ["keys list", "batch list", "chat hi"])
def test_a_server_that_is_down_is_one_sentence(line):
    with socket.socket() as closed, pytest.raises(CommandError, match="is it running"):
        closed.bind(("127.0.0.1", 0))
        run(line, f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("line", "more", "words"),
    [
        ("keys list", ["--key", "sk-one\nsk-two"], "the key"),
        ("keys list", ["--key", "“sk-one”"], "the key"),
        ("keys list", ["--url", "http://[::1"], "not a URL"),
        ("keys list", ["--url", "localhost:port"], "not a URL"),
        ("keys create a --weight nan", [], "cannot send"),
        ("adapters create a", ["."], "cannot read adapter_config.json"),
    ],
)
def test_what_cannot_be_sent_is_one_sentence_without_the_key(server, tmp_path, line, more, words):
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).mkdir()  # Unreadable even for root.
    with pytest.raises(CommandError, match=words) as caught:
        run(line, server.url, *more)
    assert "sk-" not in str(caught.value)
    assert server.requests == []


def test_a_name_of_dots_stays_a_name(server):
    server.will_reply(b"", 204)
    run("adapters delete ..", server.url)
    assert server.requests[0].path == "/admin/v1/adapters/%2E%2E"


@pytest.mark.parametrize("line", ["keys list", "chat hi"])
def test_a_redirect_is_named_and_not_followed(server, other, line):
    server.will_reply(b"", 307, {"Location": other.url})
    with pytest.raises(CommandError, match=f"307: .*{other.url}"):
        run(line, server.url)
    assert other.requests == []


@pytest.mark.parametrize("line", ["keys list", "batch list", "chat hi"])
def test_the_key_of_a_local_server_never_goes_to_a_proxy(server, other, monkeypatch, line):
    monkeypatch.setenv("HTTP_PROXY", other.url)
    for one in server, other:
        one.will_reply(EMPTY_PAGE)
    assert run(line, server.url).exit_code == 0
    assert (len(server.requests), other.requests) == (1, [])


def test_a_remote_server_is_reached_through_the_proxy_without_this_hosts_key(other, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", other.url.removeprefix("http://"))
    monkeypatch.setenv("ALL_PROXY", other.url.replace("http", "socks5"))  # Meant for other tools.
    other.will_reply(EMPTY_PAGE)
    assert run("keys list", "appliance.invalid").exit_code == 0
    (request,) = other.requests
    assert request.path.startswith("http://appliance.invalid/admin/v1/keys")
    assert "Authorization" not in request.headers


def test_chat_prints_a_reply_with_any_line_separator(server):
    texts = ["one\u2028two", "\x85three\n"]
    events = [{"choices": [{"delta": {"content": text}}]} for text in texts]
    lines = [f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events]
    server.will_reply("".join([*lines, "data: [DONE]\n\n"]).encode())
    assert run("chat hi", server.url).stdout == "".join(texts) + "\n"


@pytest.mark.parametrize(("input_tokens", "probe_tokens"), [(6, 6), (128, 16)])
def test_a_benchmarks_first_prompt_is_no_longer_than_its_workloads(
    server, input_tokens, probe_tokens
):
    server.will_reply(b'data: {"completion_tokens": 1}\n\n')
    server.will_reply(b"", 404)
    target = Target(url=server.url, headers={}, api=Api.GENERATE, max_token_id=99)
    workload = Workload(requests=1, input_tokens=input_tokens, output_tokens=1)
    asyncio.run(measure(target, {"custom": workload}, repetitions=0, command=[]))
    assert len(json.loads(server.requests[0].body)["input_ids"]) == probe_tokens


def test_the_help_imports_no_http_library():
    code = "import sys, appliance.cli.main; print({'httpx', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"set()\n"
