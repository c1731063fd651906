"""Adding adapters in the console: cancelling, folders, and refusals."""

import re
import shutil
import threading
import uuid
from types import SimpleNamespace

import pytest

from tests.support.adapters import CONFIG, WEIGHTS, edit, save_adapter
from tests.support.hub import serve_hub
from tests.support.server import Server, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long]


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    """A mock of the Hub, which answers only while `is_open` is set."""
    root = tmp_path_factory.mktemp("hub")
    for seed, name in enumerate(["one", "two"]):
        save_adapter(tiny, root / "org" / name, seed, r=64, target_modules="all-linear")
    edit(shutil.copytree(root / "org/two", root / "org/bad"), r=3)
    hub = SimpleNamespace(folder=root / "org", is_open=threading.Event())
    with serve_hub(root, lambda path: hub.is_open.wait(120) and None) as hub.variables:
        yield hub


@pytest.fixture(scope="module")
def server(tiny, hub, tmp_path_factory):
    flags = "--import-root", hub.folder
    with Server(tiny, tmp_path_factory.mktemp("console"), *flags, env=hub.variables) as server:
        yield server


@pytest.fixture
def name(server, hub):
    """An adapter that is at its first version."""
    name = uuid.uuid4().hex
    server.create("/adapters", name=name, source="one")
    yield name
    hub.is_open.set()


def begin_version(console, name, folder=None):
    console.visit("Adapters")
    console.press(f"Versions of {name}")
    console.press("Add a version")
    if folder:
        choose(console, folder / CONFIG, folder / WEIGHTS)


def begin_adapter(console, name):
    console.visit("Adapters")
    console.press("Add an adapter")
    console.page.get_by_label("Name", exact=True).fill(name)


def choose(console, *paths):
    console.page.get_by_label("Drop files here").set_input_files(paths)


def drop(console, path):
    """Drops as from a file manager."""
    box = console.page.get_by_text("Drop files here").bounding_box()
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    event = {"x": box["x"] + box["width"] / 2, "y": box["y"] + 5, "data": data}
    devtools = console.page.context.new_cdp_session(console.page)
    for kind in "dragEnter", "dragOver", "drop":
        devtools.send("Input.dispatchDragEvent", event | {"type": kind})


def digest_of(server, source):
    digest = server.create("/adapters", name="reference", source=source)["digest"]
    server.admin.delete("/adapters/reference")
    return digest


def test_cancel_ends_an_upload(console, server, hub, name):
    page = console.page
    begin_version(console, name, hub.folder / "two")
    link = {"offline": False, "latency": 0, "downloadThroughput": -1}
    link["uploadThroughput"] = (hub.folder / "two" / WEIGHTS).stat().st_size / 10
    page.context.new_cdp_session(page).send("Network.emulateNetworkConditions", link)
    console.press("Add")
    console.sees(re.compile(r"Uploading: [2-5]\d%"))
    with page.expect_event("requestfailed", lambda request: request.method == "PUT"):
        page.keyboard.press("Escape")
    console.sees(f"“{name}” is unchanged")
    adapter = server.get(f"/adapters/{name}")
    assert (adapter["status"], adapter["version"]) == ("ready", 1)


def test_cancel_ends_an_import_that_has_begun(console, server, hub, name):
    hub.is_open.clear()
    begin_version(console, name)
    console.page.get_by_placeholder("org/adapter").fill("org/two")
    console.press("Add")
    console.sees("Fetching and checking")
    console.press("Cancel")
    console.sees(f"“{name}” is unchanged")
    hub.is_open.set()
    wait_for(lambda: not any((server.data / "adapters").glob(".import-*")))
    adapter = server.get(f"/adapters/{name}")
    assert (adapter["status"], adapter["error"], adapter["version"]) == ("ready", None, 1)


@pytest.mark.parametrize(
    ("source", "outcome"),
    [("two", "too late to cancel.* as version 2"), ("bad", "A new version of .*has shape")],
)
def test_an_outcome_that_comes_after_esc_is_shown(console, expect, server, name, source, outcome):
    page = console.page
    held = []
    page.route("**/adapters/*?wait=false", lambda route: held.append(route))
    begin_version(console, name)
    page.get_by_placeholder("org/adapter").fill(source)
    console.press("Add")
    wait_for(lambda: page.title() and held)  # A call lets Playwright deliver its events.
    response = held[0].fetch()
    wait_for(lambda: server.get(f"/adapters/{name}")["status"] != "loading")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    held[0].fulfill(response=response)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(outcome))


@pytest.mark.parametrize("way", ["dropped", "chosen"])
def test_a_trainers_folder_gives_its_topmost_adapter(console, expect, server, hub, tmp_path, way):
    folder = shutil.copytree(hub.folder / "one", tmp_path / "run")
    shutil.copytree(hub.folder / "two", folder / "checkpoint-10")
    (folder / "optimizer.pt").write_bytes(b"state")
    begin_adapter(console, way)
    if way == "dropped":
        drop(console, folder)
    else:
        with console.page.expect_file_chooser() as chooser:
            console.press("Choose a folder")
        chooser.value.set_files(folder)
    expect(console.page.get_by_role("button", name="Remove")).to_have_count(2)
    console.press("Add")
    console.sees("is ready, as version 1")
    assert server.get(f"/adapters/{way}")["digest"] == digest_of(server, "one")


def test_files_that_will_not_do_say_why(console, hub, tmp_path):
    begin_adapter(console, "never")
    drop(console, tmp_path)
    console.sees(f"That folder has no {CONFIG}")
    drop(console, hub.folder)
    console.sees("There are adapters in both")
    folder = shutil.copytree(hub.folder / "one", tmp_path / "moved")
    choose(console, folder / CONFIG, folder / WEIGHTS)
    console.sees(WEIGHTS)
    shutil.rmtree(folder)
    console.press("Add")
    console.sees("has changed or cannot be read")


def test_a_second_choice_adds_to_the_first(console, server, hub):
    begin_adapter(console, "pieces")
    choose(console, hub.folder / "two" / CONFIG, hub.folder / "one" / "README.md")
    choose(console, hub.folder / "one" / WEIGHTS)
    console.press("Remove README.md")
    drop(console, hub.folder / "two" / WEIGHTS)  # It replaces the file of that name.
    console.press("Add")
    console.sees("is ready, as version 1")
    assert server.get("/adapters/pieces")["digest"] == digest_of(server, "two")


def test_an_adapter_stays_ready_after_a_refused_version(console, expect, server, hub, name):
    begin_version(console, name, hub.folder / "bad")
    console.press("Add")
    expect(console.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("has shape")
    assert server.get(f"/adapters/{name}")["status"] == "ready"
    expect(console.page.get_by_role("group", name="Files")).to_contain_text("has shape")
    console.press("Cancel")
    expect(console.row(name)).to_contain_text(re.compile("last new version was refused.*Ready"))


def test_a_taken_name_is_refused_beside_its_field(console, expect, hub, name):
    begin_adapter(console, name)
    choose(console, hub.folder / "two" / CONFIG, hub.folder / "two" / WEIGHTS)
    console.press("Add")
    field = console.page.get_by_label("Name", exact=True)
    taken = re.compile(rf"^The name “{name}” is taken by an adapter\. Requests")
    expect(field).to_have_accessible_description(taken)
