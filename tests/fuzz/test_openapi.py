"""Schemathesis on both ports of a real server: no 500, no hang, no traceback and no restart.

Nothing that is generated can make the server reach out: hosts and ports are pinned to a socket
that the test holds, the Hub is off, no media host is allowed, and the import root is the test's.
"""

import os
import socket

import pytest
import requests
import schemathesis
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.adapters import save_adapter
from tests.support.server import ADMIN_KEY, Server, bearer
from tests.support.weights import NORM, payload, probe, tensors_of

pytestmark = pytest.mark.long
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "3"))  # For each operation, valid and invalid alike.
SEED = int(os.environ.get("FUZZ_SEED", "0"))
HANG_SECONDS = 60
GROUPS = "/init_weights_update_group", "/admin/v1/weight-groups"
WRONG = "", "-1", "9" * 30, "nan", "\0", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def held_port():
    with socket.socket() as held:  # It never listens, so each attempt is refused at once.
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def server(tiny, held_port, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    save_adapter(tiny, folder / "imports/style")
    flags = ["--served-model-name", "tiny", "--import-root", folder / "imports"]
    hub = {"HF_HOME": str(folder / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{held_port}"}
    with Server(tiny, folder, *flags, env=hub | {"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def good_bodies(tiny):
    """A body that is wholly generated is mostly refused at its first field."""
    return {
        "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 4}},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
        "/v1/responses/input_tokens": {"input": "Hi"},
        "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [5]},
        "/vertex_generate": {"instances": [{"text": "Hi"}], "parameters": {}},
        "/load_lora_adapter": {"lora_name": "other", "lora_path": "style"},
        "/update_weights_from_disk": {"model_path": str(tiny)},
        "/update_weights_from_tensor": payload(tensors_of(tiny, NORM)),
        "/get_weights_by_name": {"name": NORM},
        "/admin/v1/adapters/{name}": {"source": "style"},
        "/admin/v1/weight-versions": {"model_path": str(tiny)},
        "/tokenize": CHAT,
        "/invocations": CHAT,
        "/v1/messages": CHAT,
        "/v1/messages/count_tokens": CHAT,
        "/v1/chat/completions": CHAT,
        "/admin/v1/chat/completions": CHAT,
    }


def real_names(server, path):
    """Path parameters that name things which exist, and which it creates."""
    if "{key_id}" in path:
        return {"key_id": server.new_key()["id"]}
    if "/adapters/" in path:
        server.admin.post("/adapters", json={"name": "style", "source": "style"})
        return {"name": "style"}
    if "{response_id}" in path:
        body = {"input": "Hi", "max_output_tokens": 1}
        made = server.http.post("/v1/responses", json=body, headers=bearer(ADMIN_KEY))
        return {"response_id": made.json()["id"]}
    if "{completion_id}" in path:
        body = CHAT | {"store": True}
        made = server.http.post("/v1/chat/completions", json=body, headers=bearer(ADMIN_KEY))
        return {"completion_id": made.json()["id"]}
    if "{file_id}" in path or "{batch_id}" in path:
        client = server.openai.with_options(api_key=ADMIN_KEY)
        row = b'{"custom_id": "a", "body": {"prompt": "Hi", "max_tokens": 1}}'
        file = client.files.create(file=("rows.jsonl", row), purpose="batch")
        if "{file_id}" in path:
            return {"file_id": file.id}
        fields = {"endpoint": "/v1/completions", "completion_window": "24h"}
        return {"batch_id": client.batches.create(input_file_id=file.id, **fields).id}
    return {"version": "default"} if "{version}" in path else {}


def pinned(value, port):
    """A body in which every host and port is that of the socket which the test holds."""
    pins = dict.fromkeys(["master_address", "bootstrap_host"], "127.0.0.1")
    pins |= dict.fromkeys(["master_port", "bootstrap_port"], port)
    if isinstance(value, dict):
        return {k: pins[k] if v and k in pins else pinned(v, port) for k, v in value.items()}
    return [pinned(item, port) for item in value] if isinstance(value, list) else value


def unblock(server):
    """Ends whatever makes later calls wait by design, or could silence the log."""
    paths = "resume_memory_occupation end_weight_update continue_generation release_requests"
    for path in *paths.split(), "stop_profile":
        assert server.http.post(f"/{path}", headers=bearer(ADMIN_KEY)).status_code != 500
    server.http.post("/configure_logging", json={"log_level": "info"}, headers=bearer(ADMIN_KEY))


def modes_of(operation):
    """Schemathesis searches for seconds, and in vain, for a wrong name or query: see WRONG."""
    can_be_wrong = operation.body and not operation.path_parameters
    return GenerationMode if can_be_wrong else [GenerationMode.POSITIVE]


def try_operation(server, session, operation, mode, good, port):
    """Sends generated calls to one operation, and returns their statuses."""
    names, statuses = real_names(server, operation.path), []

    @seed(f"{SEED} {operation.label} {mode}")
    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(operation.as_strategy(mode), st.randoms(use_true_random=True))
    def call(case, random):
        if random.random() < 0.7:
            case.path_parameters = case.path_parameters | names
            if good and isinstance(case.body, dict):
                kept = random.sample([*case.body], min(len(case.body), random.randint(1, 3)))
                case.body = good | {name: case.body[name] for name in kept}
        query_names = [one.name for one in operation.query]
        if query_names and random.random() < 0.4:
            case.query = {random.choice(query_names): random.choice(WRONG)}
        if operation.path in GROUPS and operation.method.upper() == "POST":
            peer = {"master_address": "127.0.0.1", "master_port": port, "timeout_seconds": 0.1}
            case.body = (case.body if isinstance(case.body, dict) else {}) | peer
            # A join that fails takes seconds to say so.
            case.media_type, case.query = "application/json", {"wait": "false"}
        case.body = pinned(case.body, port)
        sent = case.as_transport_kwargs(headers=bearer(ADMIN_KEY))
        sent["headers"].update(bearer(ADMIN_KEY))
        try:
            reply = session.request(**sent, timeout=HANG_SECONDS, allow_redirects=False)
        except (requests.exceptions.InvalidJSONError, requests.exceptions.InvalidHeader):
            return  # The client cannot send it.
        statuses.append(reply.status_code)
        assert reply.status_code != 500 and "internal error" not in reply.text, sent
        assert "Traceback" not in server.log, sent

    call()
    return statuses


@pytest.mark.parametrize("port", ["url", "admin_url"])
def test_no_call_is_a_server_error(server, good_bodies, held_port, port):
    url = getattr(server, port)
    document = server.http.get(f"{url}/openapi.json").json()
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=url)
    schema.config.generation.update(with_security_parameters=False)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == sum(map(len, document["paths"].values()))
    seen = set()
    with requests.Session() as session:
        session.trust_env = False
        for operation in operations:
            good = good_bodies.get(operation.path)
            for mode in modes_of(operation):
                statuses = try_operation(server, session, operation, mode, good, held_port)
                assert statuses, operation.label
                seen.update(statuses)
            unblock(server)
    assert {200, 400, 404} <= seen
    assert probe(server)[1]
    server.wait_until_idle()
    assert not any(process["restarts"] for process in server.get("/status")["processes"])
    assert "Traceback" not in server.log
