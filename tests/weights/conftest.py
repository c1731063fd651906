"""One server for all tests of weight updates, with the checkpoints to send to it."""

import httpx
import pytest

from tests.support.hub import serve_hub
from tests.support.models import Reference, save_model
from tests.support.server import Server
from tests.support.weights import perturbed


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """The checkpoint that the server starts with."""
    shape = {"vocab_size": 32768, "max_position_embeddings": 200_000, "tie_word_embeddings": True}
    return save_model(tmp_path_factory.mktemp("base"), **shape)


@pytest.fixture(scope="package")
def import_root(base, tmp_path_factory):
    """A folder with two other checkpoints of the same model, "one" and "two"."""
    import_root = tmp_path_factory.mktemp("checkpoints")
    for seed, name in enumerate(["one", "two"]):
        perturbed(base, import_root / name, seed)
    return import_root


@pytest.fixture(scope="package")
def references(base, import_root):
    return {
        "default": Reference(base),
        "one": Reference(import_root / "one"),
        "two": Reference(import_root / "two"),
    }


@pytest.fixture(scope="package")
def shared_server(base, import_root, tmp_path_factory):
    hub = tmp_path_factory.mktemp("hub")
    perturbed(base, hub / "org/tuned", 1)
    flags = (
        "--import-root",
        import_root,
        "--trusted-network",
        "127.0.0.0/8",
        "--weight-update-timeout",
        6,
    )
    with (
        serve_hub(hub) as variables,
        Server(
            base,
            tmp_path_factory.mktemp("weights"),
            *flags,
            env=variables | {"GLOO_SOCKET_IFNAME": "lo"},
        ) as server,
    ):
        yield server


@pytest.fixture
def server(shared_server):
    """Each test finds the first weights, and leaves no page borrowed."""
    yield shared_server
    shared_server.wait_until_idle()
    assert shared_server.get("/status")["state"] == "ready"
    assert shared_server.admin.post("/weight-versions/default/activate").json()["active"]
    assert "Traceback" not in shared_server.log
    assert not shared_server.restarts("engine")


@pytest.fixture
def keyless(server):
    """A client with no key, as slime has. The server trusts its network."""
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http
