"""The manual's examples as they stand, on SmolLM2, with only the ports changed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.adapters import save_adapter
from tests.support.gateways import grpc_address
from tests.support.manual import code_blocks
from tests.support.models import SMOL
from tests.support.server import ADMIN_KEY, KEY, Server, environment

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with Server(SMOL, folder, "--grpc-port", 0, "--context-length", 300) as server:
        yield server


def run(server, folder, *program, script):
    script = script.replace("localhost:30000", server.url.removeprefix("http://"))
    env = environment(
        KEY=KEY,
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        APPLIANCE_URL=server.url,
        APPLIANCE_ADMIN_URL=server.admin_url,
        APPLIANCE_API_KEY=KEY,
        APPLIANCE_ADMIN_API_KEY=ADMIN_KEY,
    )
    script = script.replace("127.0.0.1:30002", grpc_address(server))
    done = subprocess.run([*program, script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_python_examples(server, tmp_path):
    pages = "README.md", "docs/structured.md", "docs/responses.md", "docs/grpc.md", "docs/api.md"
    script = f"import anthropic\nfrom pydantic import BaseModel\nKEY = {KEY!r}\n"
    script += "".join(block for page in pages for block in code_blocks(page, "python"))
    printed = run(server, tmp_path, sys.executable, "-c", script=script)
    assert re.search(r"^(length|stop)\n.*\[\[-\d", printed, re.S | re.M)  # gRPC, then a Runtime.


def test_the_shell_examples(server, tmp_path):
    save_adapter(SMOL, tmp_path / "my-adapter", 0, strength=0.01)
    save_adapter(SMOL, tmp_path / "retrained", 1, strength=0.01)
    script = re.search(r"^curl .*", code_blocks("README.md", "sh")[0], re.S | re.M)[0]
    script += "".join(
        code_blocks(f"docs/{name}.md", "sh")[0] for name in ("adapters", "admin", "batches")
    )
    printed = run(server, tmp_path, "bash", "-ec", script=script)
    assert printed.count('"chat.completion"') == 2
    assert '"status_code":200' in (tmp_path / "rows.results.jsonl").read_text().replace(" ", "")
    assert server.get("/adapters/support")["version"] == 1


def test_the_first_commands_of_the_api_pages(server, tmp_path):
    def output_of(page):
        return run(server, tmp_path, "bash", "-ec", script=code_blocks(page, "sh")[0])

    assert re.search(r'data: \[DONE\].*"meta_info"', output_of("docs/api.md"), re.S)
    assert '"output_text"' in output_of("docs/responses.md")
    assert "sglang:num_running_reqs" in output_of("docs/monitoring.md")


def test_the_guides(server, tmp_path):
    script = "".join(code_blocks("docs/guides/team.md", "sh")[1:])  # The first needs Docker.
    assert '"chat.completion"' in run(server, tmp_path, "bash", "-ec", script=script)
    assert "smoke-test" in (tmp_path / "usage.csv").read_text()
    names = {key["name"] for key in server.get("/keys")["data"]}
    assert "search-prod" in names and "bob" not in names

    script = "".join(code_blocks("docs/guides/teams.md", "sh"))
    assert "customer-17" in run(server, tmp_path, "bash", "-ec", script=script)
    assert "helpdesk-bot" in (tmp_path / "support.csv").read_text()
    assert float(server.get("/tenants/support")["spent"]) > 0

    script = code_blocks("docs/guides/tuning.md", "sh")[-1]
    assert '"queue_ms"' in run(server, tmp_path, "bash", "-ec", script=script)
