import httpx
import pytest

from tests.support.hub import serve_hub
from tests.support.models import Reference, save_model
from tests.support.server import Server
from tests.support.weights import perturbed


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    shape = {"vocab_size": 32768, "max_position_embeddings": 200_000, "tie_word_embeddings": True}
    return save_model(tmp_path_factory.mktemp("base"), **shape)


@pytest.fixture(scope="package")
def root(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for seed, name in enumerate(["one", "two"]):
        perturbed(base, root / name, seed)
    return root


@pytest.fixture(scope="package")
def truth(base, root):
    return {
        "default": Reference(base),
        "one": Reference(root / "one"),
        "two": Reference(root / "two"),
    }


@pytest.fixture(scope="package")
def shared_server(base, root, tmp_path_factory):
    hub = tmp_path_factory.mktemp("hub")
    perturbed(base, hub / "org/tuned", 1)
    flags = "--import-root", root, "--trusted-network", "127.0.0.0/8", "--weight-update-timeout", 6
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
    """As slime calls."""
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http
