"""The admin commands find the server on their own host, with no flag for its URL."""

import gzip
import json
import zipfile

import httpx
import pytest

from admin.db import maintenance
from appliance.config.errors import StartError
from tests.support.server import Server, command, environment


@pytest.mark.long
def test_the_admin_commands_manage_a_running_server(tiny, tmp_path):
    with Server(tiny, tmp_path, "--trusted-network", "127.0.0.0/8", key=None) as server:
        env = environment(APPLIANCE_DATA_DIR=str(server.data))

        def run(line, *more, status=0):
            done = command(*line.split(), *more, env=env)
            assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
            return json.loads(done.stdout) if "--json" in line else done.stdout or done.stderr

        created = run("keys create [red]team --token-budget 90 --scope inference,metrics")
        key = {"secret": created.strip()}
        profile = run("profiles start --json")["id"]
        assert server.generate(key).status_code == 200
        assert "aten::" in run("profiles stop")
        run(f"profiles trace {profile} --output", tmp_path / "trace.gz")
        assert json.loads(gzip.decompress((tmp_path / "trace.gz").read_bytes()))["traceEvents"]
        assert "[red]team" in run("keys list")
        assert run("usage --json")["data"][0]["completion_tokens"] == 3
        assert run("usage --csv --group-by none").splitlines()[1] == "1,5,0,3,0,0,0"
        changed = run("keys update [red]team --clear token-budget --weight 2 --json")
        assert (changed["token_budget"], changed["weight"], len(changed["scopes"])) == (None, 2, 2)
        assert run("cache flush --json")["tokens_freed"] == 7
        assert "409" in run("keys create [red]team", status=1)
        run("keys revoke [red]team")
        assert server.generate(key).status_code == 401
        run("keys rotate admin-api-key")  # Its file is rewritten, so commands go on working.
        assert "key.rotate" in run("audit")
        assert "ready" in run("status")

        # A trusted peer needs no key on the data port, and still needs one on the admin port.
        assert httpx.post(f"{server.url}/flush_cache").status_code == 200
        assert httpx.get(f"{server.admin_url}/admin/v1/status").status_code == 401
    assert "is it running?" in run("status", status=1)


@pytest.mark.long
def test_doctor_names_each_problem(tiny, tmp_path):
    healthy = command("doctor", "--model", tiny, "--data-dir", tmp_path, "--device", "cpu")
    assert (healthy.returncode, healthy.stdout.count("ok  ")) == (0, 7)
    (tmp_path / "appliance.db").write_text("not a database" * 100)
    flags = ["--model", tmp_path / "none", "--data-dir", tmp_path]
    flags += ["--device", "cuda", "--base-gpu-id", 99]
    broken = command("doctor", "--json", *flags)
    failed = {result["check"] for result in json.loads(broken.stdout) if not result["ok"]}
    assert (broken.returncode, failed >= {"gpu", "database", "model"}) == (1, True)


def test_a_database_command_finds_its_file_among_the_flags(tmp_path, capsys):
    data = str(tmp_path / "data")
    saved = str(tmp_path / "saved.zip")
    maintenance.main("upgrade", "--data-dir", data)
    done = command("db", "backup", "--enable-metrics", saved, "--data-dir", data)
    assert (done.returncode, zipfile.is_zipfile(saved)) == (0, True), done.stderr
    assert "--enable-metrics has no effect" in done.stderr
    maintenance.main("restore", "--no-auth", "false", "--data-dir", data, saved)
    assert f"Restored {saved}" in capsys.readouterr().out
    for line, words in [
        (["backup"], "one file"),
        (["restore", saved, saved], "one file"),
        (["upgrade", "other.db"], "only flags"),
    ]:
        with pytest.raises(StartError, match=words):
            maintenance.main(*line, "--data-dir", data)
