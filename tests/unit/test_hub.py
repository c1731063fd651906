"""Fetching from the Hub, with its real client: errors, outages, mirrors and the cache."""

import json
import shutil
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants, hf_hub_download

from admin.adapters.sources import AdapterFetcher
from admin.import_roots import ImportRoots
from admin.weights.checkpoints import find_checkpoint
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.files.draft import read_draft_model
from appliance.models.loader import find_shards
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
def hub(tmp_path, tiny, monkeypatch):
    def point_at(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    folder = shutil.copytree(tiny, tmp_path / "org/model")
    hub = SimpleNamespace(
        intercept=lambda path: None, point_at=point_at, folder=folder, is_mirror=False
    )
    no_waiting = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waiting)  # Between its retries.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with serve_hub(tmp_path, lambda path: hub.intercept(path), lambda: hub.is_mirror) as variables:
        point_at(variables["HF_ENDPOINT"])
        yield hub


@pytest.fixture
def mirror(hub):
    hub.is_mirror = True
    return hub


def read(name="org/model", **flags):
    return read_model(name, Settings(device="cpu", **flags))


def start_server(name="org/model"):
    return Path(read(name)[0].folder)


def update_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def write_index(folder, names):
    (folder / "model.safetensors").unlink(missing_ok=True)
    weight_map = {f"tensor{number}": name for number, name in enumerate(names)}
    update_json(folder / "model.safetensors.index.json", weight_map=weight_map)


def load_weights(source="org/model", roots=()):
    model = SimpleNamespace(folder="", spec=SimpleNamespace(encoder=None))
    config = SimpleNamespace(roots=roots, model_path="", model=model)
    return find_checkpoint(source, config, SimpleNamespace(find_difference=lambda path: None))


def load_weights_from(folder):
    return load_weights(str(folder), roots=[folder.parent])


@pytest.mark.parametrize("words", REFUSALS)
def test_each_refusal_is_named_at_a_start_a_load_and_an_import(hub, tmp_path, words):
    hub.intercept = lambda path: REFUSALS[words]
    with pytest.raises(StartError, match=words):
        start_server()
    with pytest.raises(ApiError, match=words):
        load_weights()
    with pytest.raises(ApiError, match=words):
        AdapterFetcher(tmp_path, 100).from_source("org/model", ImportRoots([]))


def test_a_cached_branch_serves_a_start_but_never_passes_for_new_weights(hub, monkeypatch):
    folder = start_server()
    files = load_weights()
    hub.intercept = lambda path: (503, {})
    assert (start_server(), load_weights(f"org/model@{COMMIT}")) == (folder, files)
    with pytest.raises(ApiError, match="answered 503"):
        load_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (start_server(), load_weights()) == (folder, files)
    with pytest.raises(StartError, match="HF_HUB_OFFLINE"):
        start_server("org/other")


def test_a_hub_that_fails_after_naming_a_new_commit_passes_off_no_old_one(
    hub, tmp_path, monkeypatch
):
    load_weights()
    monkeypatch.setattr("tests.support.hub.COMMIT", "2" * 40)
    (tmp_path / "org/model/model.safetensors").write_text("new")
    lookups = iter([None, (503, {})])
    hub.intercept = lambda path: next(lookups, None)
    assert [Path(file).read_text() for file in load_weights()] == ["new"]


@pytest.mark.timeout(30)
def test_a_hub_that_never_answers_holds_up_no_start(hub, monkeypatch):
    folder = start_server()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert start_server() == folder
        with pytest.raises(StartError, match="did not answer"):
            start_server("org/other")


def test_all_files_come_from_the_commit_of_the_config(hub, tmp_path, monkeypatch):
    def push_meanwhile(path):
        if any(tmp_path.glob("cache/*/snapshots/*/config.json")):
            monkeypatch.setattr("tests.support.hub.COMMIT", "2" * 40)

    hub.intercept = push_meanwhile
    folder = start_server()
    assert (folder / "model.safetensors").exists()
    assert [path.name for path in folder.parent.iterdir()] == [COMMIT]


def test_a_mirror_with_no_listing_serves_a_start_and_later_offline_ones(mirror, monkeypatch):
    update_json(mirror.folder / "generation_config.json", top_k=7)
    requested = []
    mirror.intercept = requested.append
    model, text = read()
    assert model.sampling_defaults["top_k"] == 7
    assert text.chat_template == read(str(mirror.folder))[1].chat_template
    assert Path(load_weights()[0]).samefile(f"{model.folder}/model.safetensors")
    assert [path for path in requested if "/resolve/" not in path] == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read() == (model, text)


def test_a_cache_that_transformers_filled_serves_offline(hub, monkeypatch):
    (hub.folder / "trainer_state.json").write_text("{}")
    transformers.AutoModelForCausalLM.from_pretrained("org/model").save_pretrained(
        hub.folder, max_shard_size="20KB"
    )
    (hub.folder / "model.safetensors").unlink(missing_ok=True)
    monkeypatch.setattr("tests.support.hub.COMMIT", "2" * 40)
    transformers.AutoModelForCausalLM.from_pretrained("org/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, text = read()
    assert text.chat_template == tokenizer.chat_template
    shards = find_shards(Path(model.folder))
    assert len(load_weights()) == len(shards) > 1

    shards[0].unlink()
    with pytest.raises(StartError, match=f"{shards[0].name}.*unset HF_HUB_OFFLINE"):
        read()


def test_shards_have_any_names_and_download_together(hub):
    names = ["a b.safetensors", "parts/second.safetensors"]
    write_index(hub.folder, names)
    (hub.folder / "parts").mkdir()
    for name in names:
        (hub.folder / name).write_text(name)
    both = threading.Barrier(2, timeout=10)

    def wait_for_the_other(path):
        if path.endswith(("b.safetensors", "second.safetensors")):
            both.wait()

    hub.intercept = wait_for_the_other
    assert [shard.read_text() for shard in find_shards(start_server())] == names
    assert [Path(shard).read_text() for shard in load_weights()] == names
    assert [Path(shard).read_text() for shard in load_weights_from(hub.folder)] == names


def test_modelopts_file_is_read_before_any_weight_is_fetched(hub):
    update_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    paths = []
    hub.intercept = paths.append
    with pytest.raises(StartError, match="W4A8_AWQ"):
        read()
    assert paths and not any("safetensors" in path for path in paths)


def test_the_config_may_name_the_weights(mirror):
    (mirror.folder / "own.safetensors").write_text("own")
    update_json(mirror.folder / "config.json", transformers_weights="own.safetensors")
    assert [shard.read_text() for shard in find_shards(start_server())] == ["own"]


@pytest.mark.parametrize("name", ["../other.safetensors", "{root}/org/other.safetensors", 3])
def test_an_index_names_no_path_outside_the_model(hub, tmp_path, name):
    (tmp_path / "org/other.safetensors").write_text("other")
    write_index(hub.folder, [name.format(root=tmp_path) if isinstance(name, str) else name])
    for attempt in (
        start_server,
        load_weights,
        lambda: start_server(str(hub.folder)),
        lambda: find_shards(hub.folder),
        lambda: load_weights_from(hub.folder),
    ):
        with pytest.raises((StartError, ApiError), match="inside the model's folder"):
            attempt()


def test_a_missing_file_is_named(mirror):
    with pytest.raises(StartError, match=r"shows no config\.json"):
        start_server("org/other")
    (mirror.folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match="weights in safetensors"):
        start_server()
    write_index(mirror.folder, ["lost.safetensors"])
    with pytest.raises(StartError, match=r"has no 'lost\.safetensors'"):
        start_server()


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "modules.json"])
def test_an_optional_file_that_fails_is_not_taken_as_absent(hub, name):
    hub.intercept = lambda path: (503, {}) if path.endswith(name) else None
    with pytest.raises(StartError, match="answered 503"):
        start_server()
    hub.intercept = lambda path: (503, {})
    with pytest.raises(StartError, match="answered 503"):  # The part that was cached is no model.
        start_server()


def test_a_first_start_outlasts_a_short_outage(hub):
    answers = iter([(503, {})] * 3)
    hub.intercept = lambda path: next(answers, None)
    assert (start_server() / "model.safetensors").exists()


def test_a_tokenizer_of_its_own_brings_its_named_templates(mirror, tmp_path):
    folder = shutil.copytree(mirror.folder, tmp_path / "org/words")
    (folder / "config.json").unlink()
    (folder / "additional_chat_templates").mkdir()
    templates = {"tool_use": "{{ tools }}<tool_call>", "brief": "{{ messages }}"}
    for name, template in templates.items():
        (folder / f"additional_chat_templates/{name}.jinja").write_text(template)
    flags = {"tokenizer_path": "org/words", "tool_call_parser": "hermes"}
    assert read(**flags)[1].tool_template == templates["tool_use"]
    assert read(**flags, chat_template="brief")[1].chat_template == templates["brief"]


def test_a_tokenizers_code_and_its_own_files_come_only_when_trusted(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    (mirror.folder / "names.py").write_text("FILES = {'extra_file': 'own.words'}")
    (mirror.folder / "own.words").write_text("words")
    (mirror.folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "from .names import FILES\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    vocab_files_names = FILES\n"
        "    def __init__(self, extra_file, **options):\n"
        "        super().__init__(**options)\n"
        "        self.chat_template = open(extra_file).read()\n"
    )
    auto_map = {"AutoTokenizer": [None, "own.Own"]}
    update_json(mirror.folder / "tokenizer_config.json", auto_map=auto_map)
    assert not list(start_server().glob("*.py"))
    assert read(trust_remote_code=True)[1].chat_template == "words"


def test_an_embedding_model_brings_its_modules(mirror):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (mirror.folder / "modules.json").write_text(json.dumps(modules))
    (mirror.folder / "1_Pooling").mkdir()
    update_json(mirror.folder / "1_Pooling/config.json", pooling_mode="mean")
    update_json(mirror.folder / "sentence_bert_config.json", max_seq_length=17)
    pooling = read()[0].pooling
    assert (pooling.mode, pooling.length) == ("mean", 17)


def test_a_cache_that_does_not_say_how_to_pool_is_refused_offline(hub, monkeypatch):
    transformers.AutoModelForCausalLM.from_pretrained("org/model")
    transformers.AutoTokenizer.from_pretrained("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartError, match=r"modules\.json, which chooses its pooling") as refusal:
        read(is_embedding=True)
    folder = str(refusal.value).rpartition("serve ")[2]
    assert read(folder, is_embedding=True)[0].pooling.mode == "lasttoken"


def test_a_draft_model_may_be_a_pickle(mirror, tmp_path):
    folder = shutil.copytree(mirror.folder, tmp_path / "org/draft")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    settings = Settings(
        speculative_algorithm="STANDALONE", speculative_draft_model_path="org/draft"
    )
    draft = read_draft_model(read()[0], settings)
    assert Path(draft.folder, "pytorch_model.bin").exists()


@pytest.mark.parametrize(("name", "location"), [("./vit", "org/model/vit"), ("org/vit", "org/vit")])
def test_a_vision_tower_is_in_a_folder_or_a_repository(mirror, tmp_path, name, location):
    transformers.CLIPVisionConfig().save_pretrained(tmp_path / location)
    transformers.CLIPImageProcessorPil(image_mean=[0.0] * 3).save_pretrained(tmp_path / location)
    (tmp_path / location / "pytorch_model.bin").write_text("tower")
    update_json(
        mirror.folder / "config.json",
        architectures=["LlavaLlamaForCausalLM"],
        mm_vision_tower=name,
        mm_projector_type="mlp2x_gelu",
        image_aspect_ratio="pad",
    )
    media = read()[0].media
    assert (media.mean, media.has_own_weights) == ((0, 0, 0), False)
    assert Path(media.folder, "pytorch_model.bin").read_text() == "tower"


def test_an_adapter_comes_from_a_mirror_and_from_the_cache_only_offline(
    mirror, tmp_path, monkeypatch
):
    def gather(scratch):
        scratch.mkdir()
        AdapterFetcher(scratch, 100).from_source("org/model", ImportRoots([]))
        return (scratch / "adapter_model.bin").read_text()

    for name in "adapter_config.json", "adapter_model.bin":
        (mirror.folder / name).write_text("old")
        hf_hub_download("org/model", name)
    monkeypatch.setattr("tests.support.hub.COMMIT", "2" * 40)
    (mirror.folder / "adapter_model.bin").write_text("new")
    assert gather(tmp_path / "online") == "new"
    mirror.intercept = lambda path: (503, {})
    with pytest.raises(ApiError, match="answered 503"):
        gather(tmp_path / "outage")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert gather(tmp_path / "offline") == "old"
