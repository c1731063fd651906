"""Writes this release's fixtures, once: python -m tests.compat.write_release"""

import json
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from admin.db.database import Database
from appliance import __version__
from tests.compat.releases import DUMP, FLAGS, HOME, RELEASES, WRITTEN, move
from tests.support.adapters import save_adapter
from tests.support.models import save_model
from tests.support.oidc import Provider, signed_in
from tests.support.postgres import Postgres
from tests.support.server import ROOT, Server, bearer, wait_for
from tests.support.weights import payload, perturbed, probe, tensors_of

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
STORED_OF_A_MODEL = "name", "source", "revision", "settings", "pinned", "nodes", "prices", "kind"
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}


def add_team_and_models(server, home, provider):
    """Returns the admin API's paths that will show them."""
    limits = {"spend_limit": "500", "alert_at": [1e-6], "member_groups": ["acme-members"]}
    server.create("/tenants", name="acme", **limits)
    prices = {"input": "150", "cached_input": "0.000007", "output": "600.1"}
    server.admin.patch("/models/tiny", json={"prices": prices}).raise_for_status()
    server.admin.put("/aliases/gpt-4o", json={"model": "tiny"}).raise_for_status()
    settings = {"context_length": 64}
    server.create("/models", name="second", source=str(home / "model"), settings=settings)
    wait_for(lambda: server.get("/models/second")["status"] == "ready")
    provider.set_account("member", ["acme-members"])
    with signed_in(server, "member"):
        pass
    month = time.strftime("%Y-%m", time.gmtime())
    return [
        *("/tenants/acme", "/aliases", "/alerts", "/people", "/models/second"),
        *(f"/statements/{month}?tenant=acme", "/usage?group_by=user&tenant=acme"),
    ]


def fill(server, home, provider):
    team_paths = add_team_and_models(server, home, provider)
    key = server.new_key(name="team", tenant="acme", requests_per_minute=6000, token_budget=10**6)
    revoked = server.new_key(name="revoked")
    counted = server.new_key(name="counted")
    server.admin.delete(f"/keys/{revoked['id']}").raise_for_status()
    body = new_weights(home) | {"weight_version": "step-1"}
    trainer = bearer(server.admin_key)
    server.http.post("/update_weights_from_tensor", json=body, headers=trainer).raise_for_status()
    probes = {"weights": probe(server)}
    for version, method, path in (1, "POST", "/adapters"), (2, "PUT", "/adapters/style"):
        source = save_adapter(home / "model", home / f"imports/v{version}", version, r=2)
        body = {"name": "style", "source": str(source)}
        server.admin.request(method, path, json=body).raise_for_status()
        probes[f"style {version}"] = probe(server, lora_path="style")

    client = server.openai.with_options(api_key=key["secret"])
    body = {"prompt": "Größe", "max_tokens": 3}
    row = json.dumps({"custom_id": "one", "url": "/v1/completions", "body": body})
    file = client.files.create(file=("rows.jsonl", row.encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    output = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id)
    response = client.responses.create(model="tiny", input="東京?", max_output_tokens=4)
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Größe?"}], "max_tokens": 2}
    completion = client.chat.completions.create(**chat, store=True, user="u-1", metadata={"a": "b"})
    paths = [f"/v1/files/{file.id}{end}" for end in ("", "/content")]
    paths += [f"/v1/batches/{batch.id}", f"/v1/files/{output}/content"]
    paths += [f"/v1/responses/{response.id}{end}" for end in ("", "/input_items")]
    paths += [f"/v1/chat/completions/{completion.id}{end}" for end in ("", "/messages")]
    headers = bearer(key["secret"])
    data = {
        path: server.http.get(path, headers=headers).raise_for_status().json() for path in paths
    }
    data[paths[0]]["expires_at"] = None  # See `dump`.

    server.generate(counted).raise_for_status()
    assert server.usage(counted)["requests"] == 1
    wait_for(lambda: server.get("/alerts")["data"])
    paths = f"/keys/{key['id']}", "/adapters/style", "/weight-versions", *team_paths, "/audit"
    admin = {path: server.admin.get(path).raise_for_status().json() for path in paths}
    admin["/models/second"] = {name: admin["/models/second"][name] for name in STORED_OF_A_MODEL}
    server.children()["admin"].suspend()  # So that the journal's end stays unread.
    for _ in range(2):
        server.generate(counted).raise_for_status()
    keys = {"team": key, "revoked": revoked, "counted": counted}
    return {"keys": keys, "probes": probes, "data": data, "admin": admin, "response": response.id}


def new_weights(home):
    return payload(tensors_of(perturbed(home / "model", home / "trained", 1)))


def crash(server):
    top = psutil.Process(server.process.pid)
    tree = [top, *top.children(recursive=True)]
    for process in tree:
        process.kill()
    psutil.wait_procs(tree, 10)


def dump(home, url):
    database = Database(url)
    with database.write() as session:  # Files expire, and no flag says otherwise.
        session.connection().exec_driver_sql("UPDATE files SET expires_at = NULL")
    database.engine.dispose()
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(home / "data/appliance.db")) as connection:
            return "".join(f"{statement}\n" for statement in connection.iterdump())
    program = shutil.which("pg_dump") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_dump"))
    text = subprocess.check_output([program, "--inserts", "--no-owner", url], text=True)
    return re.sub(r"(?m)^(--.*|\\.*|)\n", "", text)  # Comments, and psql's own commands.


def write(target, model, url=None):
    with tempfile.TemporaryDirectory() as scratch, Provider() as provider:
        home = Path(scratch).resolve()
        shutil.copytree(model, home / "model")
        flags = [*FLAGS, "--response-ttl", 1e9, "--import-root", home, *provider.flags]
        flags += ["--database-url", url] if url else []
        with Server(home / "model", home, *flags, key=None) as server:
            try:
                written = fill(server, home, provider)
            finally:
                crash(server)
        left_out = shutil.ignore_patterns(
            "appliance.db*", "admin.url", "lock", "*.lock", "reserve", "*.live"
        )
        shutil.copytree(home / "data", target / "data", ignore=left_out)
        (target / DUMP).write_text(dump(home, url or f"sqlite:///{home}/data/appliance.db"))
        (target / WRITTEN).write_text(json.dumps(written, indent=1) + "\n")
        move(target, model, home, HOME, [(f"{socket.gethostname()}:", "appliance:")])
    for path in filter(Path.is_file, target.rglob("*")):
        for private in home, ROOT, f"{socket.gethostname()}:":
            text = str(private).encode()
            data = path.read_bytes()
            assert text not in data, f"{path} names {private}"
            assert text.hex().encode() not in data.lower(), f"{path} names {private}"


def main():
    target = RELEASES / __version__
    if target.exists():
        sys.exit(f"{target} exists, and a release's fixtures never change: raise the version")
    model = save_model(target / "model", **SMALL, **HEADS)
    write(target / "sqlite", model)
    with Postgres() as postgres:
        write(target / "postgres", model, postgres.new_database())


if __name__ == "__main__":
    main()
