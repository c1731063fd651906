"""Adapters through the admin API: their sources, versions, pins and refusals."""

import io
import json
import os
import pickle
import shutil
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import CONFIG, WEIGHTS, adapted, edit, save_adapter
from tests.support.hub import serve_hub
from tests.support.models import save_model
from tests.support.server import (
    ADMIN_KEY,
    Server,
    bearer,
    command,
    endless_body,
    read_to_end,
    send_and_hold,
    wait_for,
)

PROMPT = list(range(5, 45))
LIMIT = 2**20


@pytest.fixture(scope="module")
def root(endless, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for seed, name in enumerate(["one", "two", "three"]):
        save_adapter(endless, root / name, seed, target_modules="all-linear")
    return root


@pytest.fixture(scope="module")
def expected(endless, root):
    """The reference's greedy tokens with each adapter, and under None with the base model."""
    folders = {name: root / name for name in ("one", "two", "three")} | {None: None}
    return {name: adapted(endless, folder).greedy(PROMPT, 12) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def shared_server(endless, root, new_url, tmp_path_factory):
    hub = tmp_path_factory.mktemp("hub")
    shutil.copytree(root / "two", hub / "org/two")
    shutil.copytree(root / "three", hub / "org/two/step-9")
    flags = ["--database-url", new_url(), "--served-model-name", "base:1", "--import-root", root]
    flags += ["--max-loras-per-batch", 2, "--max-lora-rank", 16, "--max-adapter-bytes", LIMIT]
    flags += ["--max-adapter-versions", 3]
    with (
        serve_hub(hub) as variables,
        Server(endless, tmp_path_factory.mktemp("adapters"), *flags, env=variables) as server,
    ):
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
    for adapter in shared_server.get("/adapters")["data"]:
        assert shared_server.admin.delete(f"/adapters/{adapter['name']}").status_code == 204
    assert "Traceback" not in shared_server.log


def reply(server, name, count=12):
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    return server.post("/generate", input_ids=PROMPT, sampling_params=params, lora_path=name)


def output(server, name):
    return reply(server, name)["output_ids"]


def files(folder):
    return [("files", (name, (folder / name).read_bytes())) for name in (CONFIG, WEIGHTS)]


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return [("file", ("adapter.zip", buffer.getvalue()))]


def members(folder, prefix=""):
    return {prefix + name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)}


def stored(server):
    return set(os.listdir(server.data / "adapters"))


def test_generate_takes_an_adapters_name_as_its_model(server, root):
    server.create("/adapters", name="named", source=str(root / "two"))
    body = {"input_ids": PROMPT, "max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
    by_model = server.post("/generate", **body, model="named")["output_ids"]
    assert by_model == output(server, "named") != output(server, None)


def test_every_kind_of_source_gives_the_same_adapter(server, root, expected):
    two = root / "two"
    text = (two / CONFIG).read_text()
    unrelated = {"__MACOSX/run/adapter_config.json": b"\0", "run/README.md": b"", "run/": b""}
    uploads = [
        files(two),
        [
            ("a", ("adapter_config (1).json", text.encode("utf-16"))),
            ("b", ("mine.safetensors", (two / WEIGHTS).read_bytes())),
        ],
        zipped(members(two) | {CONFIG: text.replace("\n", "\r\n").encode("utf-8-sig")}),
        zipped(members(root / "one", "run/checkpoint-5/") | members(two, "run/") | unrelated),
        zipped(members(two, "My Adapter\\")),
    ]
    made = [
        server.admin.post("/adapters", data={"name": f"upload/{i}"}, files=upload)
        for i, upload in enumerate(uploads)
    ]
    assert [response.status_code for response in made] == [201] * 5, [r.text for r in made]
    shutil.copytree(two, root / "fleeting")
    sources = ["fleeting", str(two), "org/two", "org/two@main"]
    made = [r.json() for r in made]
    made += [server.create("/adapters", name=f"a{i}", source=s) for i, s in enumerate(sources)]
    shutil.rmtree(root / "fleeting")
    assert len({adapter["digest"] for adapter in made}) == 1
    assert {(a["version"], a["rank"], a["status"]) for a in made} == {(1, 8, "ready")}
    assert [output(server, adapter["name"]) for adapter in made] == [expected["two"]] * 9
    server.create("/adapters", name="step", source="org/two/step-9")
    assert output(server, "step") == expected["three"] != expected["two"] != expected[None]


def test_requests_choose_and_keys_limit_and_usage_is_by_adapter(server, expected):
    for name in "one", "two":
        server.create("/adapters", name=name, source=name)
    key = server.new_key(models=["one", "base:1"])
    headers = bearer(key["secret"])

    def complete(**fields):
        body = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "ignore_eos": True} | fields
        return server.http.post("/v1/completions", json=body, headers=headers)

    forms = [{"model": "one"}, {"model": "base:1:one", "lora_path": "two"}, {"lora_path": "one"}]
    (text,) = {complete(**form).json()["choices"][0]["text"] for form in forms}
    assert text != complete(model="base:1").json()["choices"][0]["text"]
    refused = [{"model": "two"}, {"lora_path": "two"}, {"model": "base:1:no"}, {"lora_path": "no"}]
    assert [complete(**form).status_code for form in refused] == [403, 403, 404, 400]
    cards = server.http.get("/v1/models", headers=headers).json()["data"]
    assert [(c["id"], c["parent"]) for c in cards] == [("base:1", None), ("one", "base:1")]
    assert server.openai.models.retrieve("two").id == "two"
    assert (
        server.openai.chat.completions.create(model="two", messages="Hi", max_tokens=2).model
        == "two"
    )

    params = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": [PROMPT] * 2, "lora_path": [None, "one"], "sampling_params": params}
    batch = server.http.post("/generate", json=body, headers=headers).json()
    assert [one["output_ids"] for one in batch] == [expected[None], expected["one"]]
    usage = server.get("/usage", key_id=key["id"], group_by="model")["data"]
    assert {row["model"]: row["completion_tokens"] for row in usage} == {"one": 27, "base:1": 17}


def test_versions_and_rollback_and_the_cache(server, root, expected):
    def put(**body):
        return server.admin.put("/adapters/v", **body).json()["version"]

    def roll_back(**body):
        return server.admin.post("/adapters/v/rollback", json=body or None)

    server.create("/adapters", name="v", source="one")
    assert roll_back().status_code == 409
    assert server.admin.post("/adapters", json={"name": "v", "source": "two"}).status_code == 409
    assert output(server, "v") == expected["one"]
    assert put(files=files(root / "two")) == 2
    assert output(server, "v") == expected["two"]
    assert roll_back().json()["version"] == 1
    again = reply(server, "v")
    assert (again["output_ids"], again["meta_info"]["cached_tokens"]) == (expected["one"], 39)
    assert [put(json={"source": "three"}), roll_back(version=1).json()["version"]] == [3, 1]
    assert put(json={"source": "three"}) == 4
    assert [v["version"] for v in server.get("/adapters/v")["versions"]] == [4, 3, 1]
    assert roll_back(version=2).status_code == 409
    output(server, None)
    assert server.create("/cache-flushes", adapter="v")["tokens_freed"] > 0
    assert [reply(server, name)["meta_info"]["cached_tokens"] for name in ("v", None)] == [0, 39]
    actions = {row["action"] for row in server.get("/audit", target="v")["data"]}
    assert actions == {"adapter.create", "adapter.update", "adapter.rollback"}


def test_running_and_queued_requests_outlast_a_replace_and_a_delete(
    server, endless, root, expected
):
    for name in "one", "two":
        server.create("/adapters", name=name, source=name)
    only = save_adapter(endless, root / "only-here", 99)
    digest = server.create("/adapters", name="late", source="only-here")["digest"]
    params = {"max_new_tokens": 100_000, "temperature": 0, "ignore_eos": True}
    held = [
        send_and_hold(
            server, {"input_ids": PROMPT, "sampling_params": params, "lora_path": name, "rid": name}
        )
        for name in ("one", "two")
    ]
    server.await_running(2)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(output, server, "late")
        wait_for(lambda: server.state()["num_waiting_reqs"] == 1)
        assert output(server, None) == expected[None]
        assert server.admin.put("/adapters/one", json={"source": "three"}).status_code == 200
        assert server.admin.delete("/adapters/late").status_code == 204
        assert server.http.post("/generate", json=endless_body(lora_path="late")).status_code == 400
        server.http.post("/abort_request", json={"rid": "one"})
        assert queued.result() == adapted(endless, only).greedy(PROMPT, 12)
    held[1].close()
    tokens = json.loads(read_to_end(held[0]).partition("\r\n\r\n")[2])["output_ids"]
    table = adapted(endless, root / "one").logits(PROMPT + tokens)[len(PROMPT) - 1 : -1, :360]
    assert (table.max(1).values - table.gather(1, torch.tensor(tokens)[:, None])[:, 0]).max() < 1e-3
    wait_for(lambda: f"{digest}.safetensors" not in stored(server))


def test_pins_and_sglangs_routes(server, root):
    def call(path, **body):
        return server.http.post(path, json=body, headers=bearer(ADMIN_KEY))

    loaded = call("/load_lora_adapter", lora_name="a/b ü", lora_path=str(root / "one"), pinned=True)
    assert loaded.json() == {
        "success": True,
        "error_message": "",
        "loaded_adapters": {"a/b ü": str(root / "one")},
    }
    wait_for(lambda: server.get("/adapters/a/b ü")["residency"] == "device")
    for name in "two", "three":
        server.create("/adapters", name=name, source=name)
        output(server, name)
    residency = {a["name"]: a["residency"] for a in server.get("/adapters")["data"]}
    assert residency == {"a/b ü": "device", "two": "host", "three": "device"}
    assert server.admin.put("/adapters/two", json={"pinned": True}).status_code == 409
    twice = call("/load_lora_adapter", lora_name="two", lora_path="two")
    assert (twice.status_code, twice.json()["success"]) == (400, False)
    assert len(twice.json()["loaded_adapters"]) == 3
    assert call("/unload_lora_adapter", lora_name="a/b ü").status_code == 200
    assert call("/unload_lora_adapter", lora_name="a/b ü").status_code == 400
    metrics = httpx.get(f"{server.admin_url}/metrics", headers=bearer(ADMIN_KEY)).text
    assert "appliance_adapters 2.0" in metrics
    assert 'appliance_adapters_on_device{model_name="base:1"} 2.0' in metrics


def test_an_import_can_run_in_the_background(server, expected):
    for name, source, status in ("soon", "org/two", "ready"), ("never", "org/none", "failed"):
        accepted = server.admin.post("/adapters?wait=false", json={"name": name, "source": source})
        assert (accepted.status_code, accepted.json()["status"]) == (202, "loading")
        wait_for(lambda: server.get(f"/adapters/{name}")["status"] == status)  # noqa: B023
    assert "org/none" in server.get("/adapters/never")["error"]
    assert output(server, "soon") == expected["two"]
    assert server.create("/adapters", name="never", source="one")["status"] == "ready"


def test_a_refused_import_leaves_the_status_to_what_is_served(server):
    server.create("/adapters", name="a", source="one")
    server.admin.put("/adapters/a?wait=false", json={"source": "org/none"})
    server.admin.post("/adapters?wait=false", json={"name": "b", "source": "org/none"})
    for name, status in ("a", "ready"), ("b", "failed"):
        wait_for(lambda: server.get(f"/adapters/{name}")["error"])  # noqa: B023
        assert server.get(f"/adapters/{name}")["status"] == status
    (listed,) = server.get("/adapters")["data"]
    assert listed == server.get("/adapters/a")
    assert server.admin.post("/adapters/a/cancel").status_code == 409
    statuses = [server.admin.request(m, "/adapters/b").status_code for m in ("DELETE", "GET") * 2]
    assert statuses == [204, 404, 404, 404]


@pytest.mark.long
@pytest.mark.parametrize(("method", "path"), [("POST", "/a/cancel"), ("DELETE", "/a")])
def test_a_cancelled_import_frees_its_name_and_stores_nothing(server, root, expected, method, path):
    slow = shutil.copytree(root / "two", root / f"slow-{method}", dirs_exist_ok=True)
    torch.save(load_file(slow / WEIGHTS), slow / "adapter_model.bin")  # Its reader takes seconds.
    (slow / WEIGHTS).unlink()
    server.admin.post("/adapters?wait=false", json={"name": "a", "source": str(slow)})
    wait_for(lambda: any(name.startswith(".") for name in stored(server)))
    assert server.admin.request(method, f"/adapters{path}").status_code == 204
    wait_for(lambda: not any(name.startswith(".") for name in stored(server)))
    assert server.admin.get("/adapters/a").status_code == 404
    assert server.create("/adapters", name="a", source="one")["version"] == 1
    assert output(server, "a") == expected["one"]


def test_an_upload_whose_sender_has_left_is_not_imported(server, root):
    upload = server.admin.build_request(
        "POST", "/adapters?wait=false", data={"name": "left"}, files=files(root / "one")
    )
    head = "".join(f"{name}: {value}\r\n" for name, value in upload.headers.items())
    with socket.create_connection((upload.url.host, upload.url.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)  # The end goes with the FIN.
        connection.sendall(f"POST {upload.url.raw_path.decode()} HTTP/1.1\r\n{head}\r\n".encode())
        connection.sendall(upload.read())
    wait_for(lambda: "the client left" in str(server.get("/audit", limit=1)))
    assert server.admin.get("/adapters/left").status_code == 404


class Marker:
    """An object whose unpickling would create a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bad_adapter_gets_its_cause_and_leaves_nothing(server, endless, root, expected, tmp_path):
    def changed(change=None, **config):
        return files(
            edit(
                shutil.copytree(root / "one", tmp_path / "x", dirs_exist_ok=True), change, **config
            )
        )

    def trained_head(tensors):
        tensors["base_model.model.lm_head.base_layer.weight"] += 0.1

    good = members(root / "one")
    first = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    other = save_model(tmp_path / "other", hidden_size=32)
    head = save_adapter(endless, tmp_path / "head", target_modules=["lm_head"])
    (root / "link").symlink_to(save_adapter(endless, tmp_path / "outside"))
    (root / "links").mkdir()
    for name in CONFIG, WEIGHTS:
        (root / "links" / name).symlink_to(tmp_path / "outside" / name)
    cases = [
        ("cut short", zipped(good | {WEIGHTS: good[WEIGHTS][:-9]})),
        ("not valid JSON", zipped(good | {CONFIG: b"{"})),
        ("another base model", files(save_adapter(other, tmp_path / "narrow"))),
        ("NaN", changed(lambda t: t[first].view(-1)[3:4].fill_(torch.nan))),
        (
            "too large for float32",
            changed(lambda t: t[first.replace("_A", "_B")].fill_(-1e38), lora_alpha=80),
        ),
        ("--max-lora-rank", files(save_adapter(endless, tmp_path / "wide", r=17))),
        ("'stray'", changed(lambda t: t.update(stray=torch.ones(1)))),
        ("no tensors: 'model.layers.0.mlp.up_proj.A", changed(lambda t: t.pop(first))),
        ("not a float", changed(lambda t: t.update({first: t[first].int()}))),
        ("targets no module", changed(target_modules=["q_proj"])),
        ("need [4, 96]", changed(r=4)),
        ("cannot use", changed(target_modules="(")),
        ("repeats too much", changed(target_modules="((a{999}){999}){999}")),
        ("lora_alpha", changed(lora_alpha="high")),
        ("whole modules", files(edit(head, trained_head))),
        ("files that the appliance started with", files(head)),
        ("escapes", zipped(good | {"../evil": b""})),
        ("--max-adapter-bytes", zipped(good | {WEIGHTS: bytes(LIMIT + 1)})),
        ("send one", zipped(members(root / "one", "a/") | members(root / "one", "b/"))),
        ("zip cannot be read", [("file", ("a.zip", zipped(good)[0][1][1][:-40]))]),
        (f"has no {WEIGHTS}", files(root / "one")[:1]),
        (
            "unsafe",
            zipped(
                {
                    CONFIG: good[CONFIG],
                    "adapter_model.bin": pickle.dumps(Marker(tmp_path / "ran"), 2),
                }
            ),
        ),
        *[
            ("outside the import roots", s)
            for s in (str(tmp_path / "outside"), "../x", "link", "links", "/no/such")
        ],
        ("does not exist", str(root / "none")),
        ("Hub", "org/none"),
        ("neither", "http://example.invalid/a"),
    ]
    server.create("/adapters", name="kept", source="two")
    before = stored(server)
    for index, (cause, given) in enumerate(cases):
        method, path, name = (
            ("PUT", "/adapters/kept", "kept") if index % 2 else ("POST", "/adapters", "new")
        )
        body = {"data": {"name": name}, "files": given}
        body = {"json": {"name": name, "source": given}} if isinstance(given, str) else body
        response = server.admin.request(method, path, **body)
        assert response.status_code == 400, response.text
        assert cause in response.json()["error"]["message"]
    for body, status in [
        ({"name": "x"}, 400),
        ({"name": "a/../b", "source": "one"}, 400),
        ({"name": "x", "source": "one", "pined": True}, 400),
        ({"name": "base:1", "source": "one"}, 409),
    ]:
        assert server.admin.post("/adapters", json=body).status_code == status
    huge = server.admin.post(
        "/adapters", data={"name": "x"}, files=[("f", ("a.zip", bytes(LIMIT)))]
    )
    assert huge.status_code == 413
    assert stored(server) <= before
    assert not (tmp_path / "ran").exists()
    assert [(a["name"], a["version"]) for a in server.get("/adapters")["data"]] == [("kept", 1)]
    assert output(server, "kept") == expected["two"]


@pytest.mark.long
def test_an_adapter_must_fit_the_engines_dtype(endless, root, new_url, tmp_path):
    def register(side, value, alpha):
        name = f"base_model.model.model.layers.0.mlp.up_proj.lora_{side}.weight"
        copy = shutil.copytree(root / "one", tmp_path / "x", dirs_exist_ok=True)
        edit(copy, lambda tensors: tensors[name].view(-1)[:1].fill_(value), lora_alpha=alpha)
        return server.admin.post("/adapters", data={"name": "x"}, files=files(copy))

    with Server(endless, tmp_path, "--database-url", new_url(), "--dtype", "float16") as server:
        for case in ("A", 1e5, 8), ("B", -1e5, 8), ("B", 1e4, 80):
            refused = register(*case)
            assert (refused.status_code, "too large for float16" in refused.text) == (400, True)
        assert register("B", 1e5, 1e-4).status_code == 201
        assert len(output(server, "x")) == 12


def test_the_command(server, root, expected):
    def run(*args):
        done = command("adapters", *args, "--url", server.admin_url, "--key", ADMIN_KEY)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert json.loads(run("create", "cli", root / "one", "--pinned", "--json"))["pinned"]
    assert "org/two" in run("update", "cli", "org/two")
    assert output(server, "cli") == expected["two"]
    run("rollback", "cli")
    assert run("list").splitlines()[1].split()[:4] == ["cli", "1", "8", "ready"]
    run("delete", "cli")
    assert server.get("/adapters")["data"] == []


@pytest.mark.long
def test_crashes_restarts_flags_and_backups(endless, root, expected, new_url, tmp_path):
    flagged = shutil.copytree(root / "three", tmp_path / "flagged")
    flags = "--database-url", new_url(), "--import-root", root, "--lora-paths", f"flag={flagged}"
    with Server(endless, tmp_path, *flags) as server:
        server.create("/adapters", name="a", source="one", pinned=True)
        server.admin.put("/adapters/flag", json={"source": "two"})
        slow = shutil.copytree(root / "two", root / f"slow-{tmp_path.name}")
        (slow / WEIGHTS).rename(slow / "adapter_model.bin")  # Its reader takes seconds to start.
        with socket.create_connection(
            (httpx.URL(server.admin_url).host, httpx.URL(server.admin_url).port)
        ) as upload:
            head = f"PUT /admin/v1/adapters/a HTTP/1.1\r\nHost: x\r\nX-API-Key: {ADMIN_KEY}\r\n"
            upload.sendall(
                f"{head}Content-Length: 999\r\n".encode()
                + b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b"
            )
            server.admin.put("/adapters/a?wait=false", json={"source": str(slow)})
            wait_for(lambda: any(name.startswith(".") for name in stored(server)))
            processes = server.children()
            for role in "admin", "engine":
                server.kill(role, processes[role])
        wait_for(lambda: server.restarts("admin") and server.restarts("engine"))
        wait_for(lambda: server.get("/adapters/a")["residency"] == "device")
        wait_for(lambda: len(stored(server)) == 3)
        assert (server.get("/adapters/a")["version"], output(server, "a")) == (1, expected["one"])
        backup_args = tmp_path / "b.zip", "--data-dir", server.data, *flags[:2]
        assert command("db", "backup", *backup_args).returncode == 0
    shutil.rmtree(flagged)
    shutil.rmtree(server.data / "adapters")
    assert command("db", "restore", *backup_args).returncode == 0
    with Server(endless, tmp_path, *flags) as server:
        assert [output(server, name) for name in ("a", "flag")] == [
            expected["one"],
            expected["two"],
        ]
        digest = server.admin.post("/adapters/flag/rollback").json()["digest"]
        (server.data / f"adapters/{digest}.safetensors").write_bytes(b"rot")
        broken = server.http.post("/generate", json=endless_body(lora_path="flag"))
        assert (broken.status_code, "unreadable" in broken.text) == (500, True)
        assert output(server, "a") == expected["one"]
    with Server(save_model(tmp_path / "other", hidden_size=32), tmp_path, *flags[:2]) as server:
        assert server.get("/adapters/a")["status"] == "unavailable"
        assert server.http.post("/generate", json=endless_body(lora_path="a")).status_code == 409
        assert len(server.openai.models.list().data) == 1
