"""The package, installed outside the checkout as users do it, answers the official client."""

import subprocess
import sys

import pytest

from tests.support.models import SMOL
from tests.support.server import ROOT, Server

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_chat(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("*.whl")
    programs = tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run(
        [programs / "pip", "install", "-q", "-c", ROOT / "constraints.txt", target], check=True
    )
    with Server(None, tmp_path / "elsewhere", key=None, program=[programs / "appliance"]) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.openai.chat.completions.create(model=SMOL, messages=messages, temperature=0)
        assert server.admin.get(f"{server.admin_url}/console/libraries/preact.js").is_success
    assert "Paris" in reply.choices[0].message.content
