import pytest
from transformers import AutoTokenizer

from tests.support.models import Reference
from tests.support.scripted import serve_scripts
from tests.support.server import Server


@pytest.fixture(scope="package")
def shared_server(tiny, tmp_path_factory):
    flags = ["--served-model-name", "org/tiny", "--allowed-origin", "https://app.example"]
    flags += [
        "--enable-return-hidden-states",
        "--grammar-timeout",
        3,
        "--grammar-cache-bytes",
        100_000,
        "--grpc-port",
        0,
    ]
    with Server(tiny, tmp_path_factory.mktemp("api"), *flags, "--max-body-bytes", 2**20) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Whatever a test sends, nothing is left running and nothing has raised."""
    yield shared_server
    shared_server.wait_until_idle()
    assert "Traceback" not in shared_server.log


@pytest.fixture(scope="package")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="package")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    with serve_scripts(tmp_path_factory.mktemp("scripted")) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log
