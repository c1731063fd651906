"""`appliance models`, and the other commands' `--model`, against a server and a mock Hub."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from typer.testing import CliRunner

from appliance.cli.admin_client import AdminClient
from appliance.cli.connection import CommandError
from appliance.cli.main import create_app
from appliance.cli.model_output import describe_fit
from tests.support.adapters import save_adapter
from tests.support.added_models import PROMPT, complete, statuses
from tests.support.hub import serve_hub
from tests.support.models import Reference, save_model
from tests.support.server import ADMIN_KEY, ROOT, Server, environment, wait_for

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub") / "team"
    save_model(root / "qwen", "qwen3")
    return root


@pytest.fixture(scope="module")
def server(tiny, root, tmp_path_factory):
    """The Hub tells the size of `team/stalled`'s weights, and never sends them."""
    is_over = threading.Event()
    asked = []

    def stall(path):
        if path.startswith("/team/stalled/") and path.endswith("model.safetensors"):
            asked.append(path)
            if len(asked) > 1:
                is_over.wait(120)

    flags = "--served-model-name", "base", "--import-root", root
    with (
        serve_hub(root.parent, stall) as env,
        Server(tiny, tmp_path_factory.mktemp("commands"), *flags, env=env) as server,
    ):
        yield server
        is_over.set()
        assert "Traceback" not in server.log


def run(server, line, *more):
    words = [*line.split(), *map(str, more), "--url", server.admin_url, "--key", ADMIN_KEY]
    return CliRunner().invoke(create_app(), words, catch_exceptions=False)


def answer(server, line, *more):
    result = run(server, line, *more, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def table(server, line):
    return [row.split() for row in run(server, line).stdout.splitlines()]


@pytest.fixture(scope="module")
def added(server):
    settings = "--setting context-length=300 --setting allow_auto_truncate=true"
    return run(server, f"models add org/chat team/qwen --alias gpt-4o {settings} --json")


def test_add_shows_the_figures_and_the_download_and_returns_when_the_model_serves(
    server, root, added
):
    assert added.exit_code == 0
    assert added.stderr.startswith("It fits. It needs ")
    assert "Its download is 0.00 GiB.\nDownloading: 0%\n" in added.stderr
    model = json.loads(added.stdout)
    assert (model["status"], model["max_request_tokens"]) == ("ready", 300)
    assert model["settings"] == {"context_length": 300, "allow_auto_truncate": True}
    assert complete(server, "gpt-4o") == Reference(root / "qwen").greedy(PROMPT, 8)
    head, chat, base = table(server, "models list")
    assert head == ["name", "status", "kind", "memory", "pinned", "aliases", "source"]
    assert chat[:3] + chat[4:] == [
        "org/chat",
        "ready",
        "generation",
        "GiB",
        "False",
        "gpt-4o",
        "team/qwen",
    ]
    assert base[0] == "base"
    assert ["settings", "context", "length", "300"] in table(server, "models show org/chat")
    assert "of org/chat (0 restarts)" in run(server, "status").stdout


def test_the_other_commands_take_and_show_the_model(server, root, added, tmp_path):
    save_adapter(root / "qwen", tmp_path)
    answer(server, "adapters create tuned --model org/chat", tmp_path)
    name, *_, model, _ = table(server, "adapters list")[1]
    assert (name, model) == ("tuned", "org/chat")
    answer(server, "adapters delete tuned")

    def active(flags=""):
        versions = answer(server, f"weights list {flags}")["data"]
        return [version["version"] for version in versions if version["active"]]

    answer(server, "weights load v2 --model org/chat", root / "qwen")
    assert (active("--model org/chat"), active()) == (["v2"], ["default"])
    answer(server, "weights activate default --model org/chat")
    assert active("--model org/chat") == ["default"]

    answer(server, "cache flush --model org/chat")
    assert table(server, "cache list")[1][2] == "org/chat"
    with pytest.raises(CommandError, match="'nobody' is not a model"):
        run(server, "profiles start --model nobody")


def test_sleep_wake_pins_and_aliases(server, added):
    assert answer(server, "models sleep org/chat")["status"] == "asleep"
    assert answer(server, "models wake org/chat")["status"] == "ready"
    changed = answer(server, "models change org/chat --pinned --alias mini")
    assert (changed["pinned"], changed["aliases"]) == (True, ["gpt-4o", "mini"])
    with pytest.raises(CommandError, match="is pinned"):
        run(server, "models sleep org/chat")
    changed = answer(server, "models change org/chat --unpinned --clear aliases --alias gpt-4o")
    assert (changed["pinned"], changed["aliases"]) == (False, ["gpt-4o"])


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("add new team/qwen --setting dtype", "takes NAME=VALUE"),
        ("add new team/qwen --setting trust-remote-code=true", "not a setting that a model may"),
        ("check /etc", "outside the import roots"),
        ("change org/chat --clear context", "has no 'context' to clear: use context_length"),
        ("show nobody", "404"),
        ("delete base", "cannot be deleted"),
    ],
)
def test_bad_input_is_one_sentence(server, added, line, phrase):
    with pytest.raises(CommandError, match=phrase):
        run(server, f"models {line}")
    assert statuses(server) == {"org/chat": "ready", "base": "ready"}


def test_ctrl_c_never_deletes_a_model_that_had_the_name_before(server, added, monkeypatch):
    call = AdminClient.call

    def interrupted_call(client, method, *args, **query):
        if method == "POST":
            signal.raise_signal(signal.SIGINT)
        return call(client, method, *args, **query)

    monkeypatch.setattr(AdminClient, "call", interrupted_call)
    with pytest.raises(CommandError, match="is taken by a model"):
        run(server, "models add org/chat team/qwen")
    assert statuses(server)["org/chat"] == "ready"


def test_a_model_that_fits_only_alone_is_said_to_take_turns():
    fit = {"weights": 15 << 30, "needed": 18 << 30, "available": 22 << 30, "beside_others": 4 << 30}
    assert describe_fit({"fit": fit, "download_bytes": 0}) == (
        "It fits. It needs 18.00 GiB of a device, with weights of 15.00 GiB, and only 4.00 GiB can "
        "be had beside the models that are awake. It will take turns with them, since their sleep "
        "leaves 22.00 GiB. It needs no download."
    )


def test_ctrl_c_during_a_download_leaves_nothing(server, root, added):
    shutil.copytree(root / "qwen", root / "stalled")
    before = sorted(root.parent.glob(".cache/appliance/*/*"))
    assert before
    words = "models", "add", "new", "team/stalled", "--url", server.admin_url, "--key", ADMIN_KEY
    program = [sys.executable, "-m", "appliance", *words]
    options = {"cwd": ROOT, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(program, **options) as process:
        assert "Downloading: 0%\n" in process.stderr
        assert table(server, "models list")[1][:3] == ["new", "downloading", "0%"]
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("Cancelled: 'new' was not added.\n")
    assert process.returncode == 130
    assert "new" not in statuses(server)
    assert sorted(root.parent.glob(".cache/appliance/*/*")) == before


def test_check_stores_nothing_and_fails_for_a_model_that_cannot_fit(server, root, added):
    assert run(server, "models check", root / "qwen").stdout.startswith("It fits. It needs ")
    shutil.copytree(root / "qwen", root / "huge")
    config = json.loads((root / "huge/config.json").read_text())
    (root / "huge/config.json").write_text(json.dumps(config | {"intermediate_size": 2**32}))
    with pytest.raises(CommandError, match=r"does not fit: it needs [\d.]+ GiB"):
        run(server, "models check huge")
    assert list(statuses(server)) == ["org/chat", "base"]


def test_a_start_that_fails_is_an_error_and_changes_nothing(server, root, added):
    shutil.copytree(root / "qwen", root / "damaged")
    (root / "damaged/model.safetensors").write_bytes(b"half")
    with pytest.raises(CommandError, match=r"'new' was not added: .*cannot read"):
        run(server, "models add new damaged")
    with pytest.raises(CommandError, match=r"'org/chat' stays as it was: .*cannot read"):
        run(server, "models change org/chat damaged")
    assert statuses(server) == {"org/chat": "ready", "base": "ready"}


def test_a_change_keeps_the_other_settings(server, added):
    changed = answer(server, "models change org/chat --setting context_length=200")
    assert changed["settings"] == {"context_length": 200, "allow_auto_truncate": True}
    assert (changed["max_request_tokens"], changed["error"]) == (200, None)
    changed = answer(server, "models change org/chat --clear allow-auto-truncate")
    assert changed["settings"] == {"context_length": 200}
    answer(server, "profiles start --model org/chat")
    answer(server, "profiles stop")
    assert table(server, "profiles list")[1][1] == "org/chat"


def test_a_change_that_brings_a_model_here_waits_for_its_start(server, added):
    with closing(sqlite3.connect(server.data / "appliance.db")) as database, database:
        columns = "version, model, state, weight_version, keys_revision, started_at, seen_at"
        copy = f"INSERT INTO nodes (id, {columns}) SELECT 'another-host:1', {columns} FROM nodes"
        database.execute(copy)
    answer(server, "models change org/chat --node another-host")
    wait_for(lambda: statuses(server)["org/chat"] == "elsewhere")
    assert answer(server, "models change org/chat --clear nodes")["status"] == "ready"


def test_delete(server, added):
    assert answer(server, "models delete org/chat") == {"deleted": "org/chat"}
    assert list(statuses(server)) == ["base"]
