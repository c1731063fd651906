"""The console in a real browser, against an appliance with several models."""

import itertools
import json
import re
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoModel

from tests.support.adapters import CONFIG, WEIGHTS, save_adapter
from tests.support.added_models import complete, statuses
from tests.support.hub import serve_hub
from tests.support.models import save_model
from tests.support.server import Server, endless_body, send_and_hold, wait_for
from tests.support.weights import perturbed

pytestmark = pytest.mark.stack
NAME = "team/<img src=x onerror=alert(1)>"
SETTINGS = {"context_length": 256, "weight_version": "7"}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A mock of the Hub. It calls `on_path` before each answer."""
    root = tmp_path_factory.mktemp("hub")
    save_model(root / "team/qwen", "qwen3")
    hub = SimpleNamespace(folder=root / "team", on_path=None)

    def intercept(path):
        if hub.on_path:
            hub.on_path(path)

    with serve_hub(root, intercept) as hub.variables:
        yield hub


@pytest.fixture(scope="module")
def server(tiny, hub, tmp_path_factory):
    flags = "--served-model-name", "base", "--import-root", hub.folder
    with Server(tiny, tmp_path_factory.mktemp("console"), *flags, env=hub.variables) as server:
        yield server


@pytest.fixture(scope="module")
def ui(server):
    """Playwright is installed only for these tests."""
    from tests.support import browser

    with browser.chromium() as chromium:
        yield browser.expect, lambda key, **more: browser.Console(chromium, server, key, **more)


@pytest.fixture
def expect(ui):
    return ui[0]


@pytest.fixture
def console(ui, server):
    console = ui[1](server.admin_key, viewport={"width": 1280, "height": 800})
    console.visit("Models")
    yield console
    assert console.page.locator("img").count() == 1  # The logo.
    console.page.close()
    # The browser logs each call that is refused.
    assert [error for error in console.errors if not re.search(r"status of 4\d\d", error)] == []


@pytest.fixture
def added(server):
    """The model that the first test adds, for a test that runs without that one."""
    if NAME not in statuses(server):
        server.create("/models", name=NAME, source="qwen", aliases=["gpt-4o"], settings=SETTINGS)


@pytest.fixture
def embedder(server, hub):
    if "embedder" not in statuses(server):
        save_model(hub.folder / "bert", "bert", auto=AutoModel)
        server.create("/models", name="embedder", source="bert")


def row(console, name, table="Models"):
    rows = console.page.get_by_role("region", name=table, exact=True).get_by_role("row")
    return rows.filter(has=console.page.locator("strong").get_by_text(name, exact=True))


def fill(console, **fields):
    for label, text in fields.items():
        console.page.get_by_role("dialog").get_by_label(re.compile(f"^{label}")).fill(text)


def check_fit(console, name, source):
    console.press("Add a model")
    fill(console, Name=name, Source=source)
    console.press("Check the fit")
    console.sees("It fits")


@pytest.mark.long
def test_a_model_is_checked_added_put_to_sleep_and_woken(console, expect, server):
    page = console.page
    console.press("Add a model")
    fill(console, Name=NAME, Source="qwen", Aliases="gpt-4o\n")
    for settings, error in (
        ("context_length", "write “context_length” as name: value"),
        ("dtype: a\n--dtype b", "dtype comes twice"),
        ("context_lenght: 256", "did you mean context_length?"),
    ):
        fill(console, Settings=settings)
        console.press("Check the fit")
        console.sees(error)
    fill(console, Settings='--context-length 256\nweight_version = "7"')
    console.press("Check the fit")
    console.sees("It fits beside the others")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"It needs[\d.]+ .iB"))
    assert list(statuses(server)) == ["base"]
    console.press("Add")
    expect(row(console, NAME)).to_contain_text("GenerationReadygpt-4o")
    assert server.get("/models/" + NAME)["settings"] == SETTINGS

    bar = page.get_by_role("img", name=re.compile(r"^CPU: base [\d.]+ .iB, team"))
    expect(bar.locator("span")).to_have_count(2)
    console.press(f"Sleep {NAME}")
    expect(row(console, NAME)).to_contain_text("Asleep")
    assert statuses(server)[NAME] == "asleep"
    console.press(f"Wake {NAME}")
    expect(row(console, NAME)).to_contain_text("Ready")
    page.get_by_label(f"Pin {NAME}").click()
    expect(page.get_by_label(f"Sleep {NAME}")).to_have_count(0)
    assert server.get("/models/" + NAME)["pinned"]
    page.get_by_label(f"Pin {NAME}").click()
    expect(page.get_by_label(f"Sleep {NAME}")).to_be_visible()


@pytest.mark.long
def test_an_alias_is_made_moved_and_deleted(console, expect, server, added):
    alias = "a/b?<i>"
    console.press("New alias")
    fill(console, Alias="gpt-4o", Model="base")
    console.press("Create alias")
    console.sees(f"already stands for “{NAME}”")
    fill(console, Alias=alias)
    console.press("Create alias")
    expect(row(console, "base")).to_contain_text(alias)
    assert complete(server, alias) == complete(server, "base")
    console.press(f"Move {alias}")
    fill(console, Model=NAME)
    console.press("Move")
    expect(row(console, alias, "Aliases")).to_contain_text(NAME)
    assert complete(server, alias) == complete(server, NAME) != complete(server, "base")
    console.press(f"Delete {alias}")
    console.press("Delete")
    expect(row(console, alias, "Aliases")).to_have_count(0)
    assert [each["alias"] for each in server.get("/aliases")["data"]] == ["gpt-4o"]


@pytest.mark.long
def test_a_paused_models_requests_are_not_shown_as_running(console, expect, server, added):
    body = endless_body()
    body["sampling_params"] |= {"max_new_tokens": 400, "n": 8}
    with send_and_hold(server, body):
        wait_for(lambda: server.state()["num_running_reqs"])
        pause = {"json": {"mode": "in_place"}, "headers": server.admin.headers}
        server.http.post("/pause_generation", **pause).raise_for_status()
        try:
            console.visit("Overview")
            expect(console.page.locator(".stats")).to_contain_text(
                re.compile(r"Running0\d+ queued, \d+ paused")
            )
            expect(console.row("base").first).to_contain_text("Paused")
        finally:
            server.admin.post("/generation/resume")


@pytest.mark.long
def test_the_playground_compares_two_models(console, expect, server, added):
    page = console.page
    console.visit("Playground")
    console.press("Compare two")
    page.get_by_label("Second model", exact=True).fill("gpt-4o")
    page.get_by_label("Max tokens").fill("12")
    page.get_by_label("Message", exact=True).fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_text(re.compile(r"\d+ tokens in, 12 out"))).to_have_count(2)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
    replies = [server.post("/v1/chat/completions", model=m, **chat) for m in ("base", NAME)]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert page.locator(".thread div > p").all_text_contents() == texts and len(set(texts)) == 2


@pytest.mark.long
def test_names_are_offered_by_what_they_can_do(console, expect, server, added, embedder):
    page = console.page
    console.visit("Playground")
    console.page.reload()  # The list of models is then sure to have the embedder.
    expect(page.get_by_label("Model", exact=True)).to_have_attribute(
        "placeholder", re.compile("^base")
    )
    expect(page.locator("datalist option[value='gpt-4o']")).to_have_count(1)
    offered = page.locator("datalist option").evaluate_all("all => all.map(one => one.value)")
    assert offered == ["base", NAME, "gpt-4o"]

    console.visit("Keys")
    console.press("New key")
    fill(console, Name="retrieval", Models="base")
    for name in "embedder", "gpt-4o", "base":
        console.press(name)
    console.press("Create key")
    console.sees("/v1/embeddings")
    assert server.get("/keys", name="retrieval")["data"][0]["models"] == ["embedder", "gpt-4o"]
    reply = subprocess.check_output(["bash", "-c", page.locator("pre").last.inner_text()])
    assert json.loads(reply)["data"][0]["embedding"]


@pytest.mark.long
def test_the_other_pages_go_by_model(console, expect, server, hub, added, tmp_path):
    page = console.page
    model = page.get_by_label("Model", exact=True)
    adapter = save_adapter(hub.folder / "qwen", tmp_path)
    console.visit("Adapters")
    console.press("Add an adapter")
    fill(console, Name="tuned")
    page.get_by_label("Base model").select_option(NAME)
    page.get_by_label("Drop files here").set_input_files([adapter / CONFIG, adapter / WEIGHTS])
    console.press("Add")
    expect(row(console, "tuned", "Adapters")).to_contain_text(NAME)
    server.admin.delete("/adapters/tuned").raise_for_status()

    tuned = perturbed(hub.folder / "qwen", hub.folder / "tuned", 0)
    server.create("/weight-versions", model=NAME, version="step/1", model_path=str(tuned))
    console.visit("Weights")
    expect(console.row("step/1")).to_have_count(0)
    model.select_option(NAME)
    console.press("Activate 7")
    console.press("Activate")
    expect(row(console, "7", "Versions")).to_contain_text("Active")
    console.press("Pause generation")
    console.press("Pause")
    console.sees(f"Generation of “{NAME}” is paused")
    assert [server.get("/generation", model=m)["paused"] for m in ("base", NAME)] == [False, True]
    console.press("Resume generation")
    console.press("Resume")
    console.sees("Pause generation")
    assert not server.get("/generation", model=NAME)["paused"]

    console.visit("Profiles and cache")
    model.first.select_option(NAME)
    page.get_by_label("Steps to record").fill("4")
    console.press("Start a profile")
    console.sees("It records while requests run")
    for name in "base", NAME:
        complete(server, name)
    expect(page.get_by_role("heading", name="Summary of")).to_contain_text(NAME)
    model.last.select_option(NAME)
    console.press("Flush…")
    console.press("Flush")
    expect(console.row(f"on the model “{NAME}”")).to_be_visible()
    wait_for(lambda: server.get("/models/" + NAME)["kv_tokens_cached"] == 0)
    assert server.get("/models/base")["kv_tokens_cached"] > 0

    server.admin.post("/models/base/sleep").raise_for_status()
    console.visit("Overview")
    expect(row(console, "base", "Load by model")).to_contain_text("Asleep")
    expect(row(console, NAME, "Load by model")).to_contain_text("Ready7")
    expect(console.row("engine-").filter(has_text=NAME)).to_have_count(1)


@pytest.mark.long
def test_a_change_sends_only_what_changed_and_a_model_is_deleted(console, expect, server, added):
    page = console.page
    pids = {process.pid for process in server.children().values()}
    for name, aliases in (NAME, ["gpt-4o", "mini"]), ("base", ["usual"]):
        console.press(f"Edit {name}")
        fill(console, Aliases="\n".join(aliases))
        console.press("Save")
        expect(row(console, aliases[-1], "Aliases")).to_contain_text(name)
        expect(page.locator("dialog")).to_have_count(0)
    assert {process.pid for process in server.children().values()} == pids

    console.press(f"Edit {NAME}")
    expect(page.get_by_label("Settings")).to_have_value(re.compile('weight_version: "7"'))
    fill(console, Settings="context_length: 128")
    console.press("Save")
    expect(row(console, NAME)).to_contain_text("Changing")
    expect(row(console, NAME)).not_to_contain_text("Changing")
    assert server.get("/models/" + NAME)["settings"] == {"context_length": 128}

    console.press(f"Delete {NAME}")
    console.press("Delete")
    expect(row(console, NAME)).to_have_count(0)
    expect(row(console, "gpt-4o", "Aliases")).to_have_count(0)
    assert NAME not in statuses(server)


@pytest.mark.long
def test_cancel_ends_a_download_and_a_check_alike(console, expect, server, hub):
    page = console.page
    downloads = Path(hub.variables["HF_HOME"], "appliance")
    is_open = threading.Event()

    def add():
        """The download waits until the test ends."""
        count = itertools.count()

        def hold(path):
            if path.endswith("model.safetensors") and next(count):  # The first asks its size.
                is_open.wait(120)

        hub.on_path = hold
        console.press("Add")

    try:
        check_fit(console, "slow", "team/qwen")
        expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Download[\d.]+ .iB"))
        add()
        expect(row(console, "slow")).to_contain_text(re.compile(r"Downloading[\d.]+% of"))
        expect(page.get_by_role("progressbar", name="Download of slow")).to_be_visible()
        console.press("Cancel slow")
        console.press("Stop adding it")
        expect(row(console, "slow")).to_have_count(0)
        assert "slow" not in statuses(server) and not any(downloads.glob("*/*"))

        hub.on_path = None
        check_fit(console, "slow", "team/qwen")
        with page.expect_request(lambda request: request.method == "DELETE"):
            add()
            console.press("Cancel")  # The call has not been answered yet.
        wait_for(lambda: "slow" not in statuses(server) and not any(downloads.glob("*/*")))
    finally:
        is_open.set()
        hub.on_path = None


@pytest.mark.long
def test_a_model_that_does_not_fit_or_start_says_why(console, expect, server, hub):
    folder = save_model(hub.folder / "broken")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**32}))
    console.press("Add a model")
    fill(console, Name="broken", Source="broken", Settings="load_format: dummy")
    console.press("Check the fit")
    console.sees(re.compile(r"it does not fit: it needs [\d.,]+ GiB"))
    console.press("Cancel")
    expect(console.page.locator("dialog")).to_have_count(0)

    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    check_fit(console, "broken", "broken")
    console.press("Add")
    expect(row(console, "broken")).to_contain_text("Failed")
    expect(row(console, "broken")).to_contain_text(server.get("/models/broken")["error"])
    console.press("Retry broken")
    expect(console.page.get_by_label("Source")).to_have_value(str(folder))
    console.press("Cancel")
    console.press("Dismiss broken")
    expect(row(console, "broken")).to_have_count(0)


@pytest.mark.long
@pytest.mark.parametrize(("theme", "width"), [("light", 1280), ("dark", 380)])
def test_each_page_is_accessible_and_fits(ui, server, added, theme, width):
    console = ui[1](server.admin_key, color_scheme=theme, viewport={"width": width, "height": 800})
    console.check_each_page()
    for title, button in ("Models", "Add a model"), ("Models", "New alias"), ("Keys", "New key"):
        console.visit(title)
        console.press(button)
        assert console.serious_findings() == [], button
        console.press("Cancel")
    assert console.errors == []
    console.page.close()
