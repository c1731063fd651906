"""The Hub's faults, as its real client meets them."""

import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from admin.adapters.sources import Gatherer
from admin.locations import ImportRoots
from admin.weights.checkpoints import find_checkpoint
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.launch.hub import DESCRIPTION, fetch
from appliance.launch.model_files import read_model
from appliance.web.errors import ApiError
from tests.support.hub import COMMIT, serve_hub

REFUSALS = {
    "accept its terms": (403, {"X-Error-Code": "GatedRepo"}),
    "no such repository": (401, {"X-Error-Code": "RepoNotFound"}),
    "no revision": (404, {"X-Error-Code": "RevisionNotFound"}),
    "disabled": (403, {"X-Error-Message": "Access to this resource is disabled."}),
    "refuses HF_TOKEN": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "may not read": (403, {}),
    "used up": (402, {"X-Error-Code": "EgressLimitReached"}),
    "rate limit": (429, {}),
    "answered 503": (503, {}),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def point_at(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    hub = SimpleNamespace(intercept=lambda path: None, point_at=point_at)
    (folder := tmp_path / "org/model").mkdir(parents=True)
    (folder / "vocab.txt").write_text("a")
    (folder / "model.safetensors").write_text("a")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with serve_hub(tmp_path, lambda path: hub.intercept(path)) as variables:
        point_at(variables["HF_ENDPOINT"])
        yield hub


def start():
    return fetch("org/model", DESCRIPTION, None, None)


def load(source="org/model"):
    config = SimpleNamespace(roots=[], model_path="", model=SimpleNamespace(folder=""))
    return find_checkpoint(source, config, [])


@pytest.mark.parametrize("words", REFUSALS)
def test_each_refusal_is_named_at_a_start_a_load_and_an_import(hub, tmp_path, words):
    def refuse(path):  # A gated repository lists its files to anyone.
        return REFUSALS[words] if "terms" not in words or "/resolve/" in path else None

    hub.intercept = refuse
    with pytest.raises(StartError, match=words):
        start()
    with pytest.raises(ApiError, match=words):
        load()
    with pytest.raises(ApiError, match=words):
        Gatherer(tmp_path, 100).from_source("org/model", ImportRoots([]))


def test_a_cached_branch_serves_a_start_but_never_passes_for_new_weights(hub, monkeypatch):
    folder, files = start(), load()
    hub.intercept = lambda path: (503, {})
    assert (start(), load(f"org/model@{COMMIT}")) == (folder, files)
    with pytest.raises(ApiError, match="answered 503"):
        load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (start(), load()) == (folder, files)
    with pytest.raises(StartError, match="HF_HUB_OFFLINE"):
        fetch("org/other", DESCRIPTION, None, None)


def test_a_hub_that_fails_after_naming_a_new_commit_passes_off_no_old_one(
    hub, tmp_path, monkeypatch
):
    load()
    monkeypatch.setattr("tests.support.hub.COMMIT", "2" * 40)
    (tmp_path / "org/model/model.safetensors").write_text("new")
    lookups = iter([None, (503, {})])
    hub.intercept = lambda path: next(lookups, None)
    assert [Path(file).read_text() for file in load()] == ["new"]


@pytest.mark.timeout(30)
def test_a_hub_that_never_answers_holds_up_no_start(hub, monkeypatch):
    folder = start()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hub.point_at(f"http://127.0.0.1:{mute.getsockname()[1]}")
        assert start() == folder
        with pytest.raises(StartError, match="did not answer"):
            fetch("org/other", DESCRIPTION, None, None)


def test_the_weights_come_from_the_commit_of_the_config(hub, tiny, tmp_path, monkeypatch):
    def push_meanwhile(path):
        if "/resolve/" not in path and any(tmp_path.glob("cache/*/snapshots/*/config.json")):
            newest = COMMIT if COMMIT in path else "2" * 40
            monkeypatch.setattr("tests.support.hub.COMMIT", newest)

    shutil.copytree(tiny, tmp_path / "org/tiny")
    hub.intercept = push_meanwhile
    read_model("org/tiny", Settings(device="cpu"))
    assert [path.parent.name for path in tmp_path.glob("cache/*/*/*/model.safetensors")] == [COMMIT]


def test_a_mirror_whose_main_is_ahead_of_its_files_serves_what_it_has(hub, monkeypatch):
    ahead = "2" * 40

    def lag(path):
        newest = ahead if path.endswith("/revision/main") else COMMIT
        monkeypatch.setattr("tests.support.hub.COMMIT", newest)
        return (404, {}) if ahead in path else None

    hub.intercept = lag
    folder = start()
    assert (folder.name, (folder / "vocab.txt").read_text()) == (COMMIT, "a")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start() == folder
