"""Nothing that a release offered may go, and nothing more may be required."""

from copy import copy, deepcopy
from types import SimpleNamespace

import pytest
import typer

import appliance
from appliance.cli.main import create_app
from appliance.config.settings import Settings
from tests.compat import surface
from tests.compat.openapi import document_lines
from tests.compat.surface import SURFACES, broken, command_lines, extend, promised


@pytest.mark.parametrize("name", SURFACES)
def test_every_promise_is_kept(name):
    assert promised(name)
    assert broken(promised(name), SURFACES[name]()) == []


@pytest.fixture(scope="module")
def document():
    return surface.admin_document()


def schema(document, name):
    return document["components"]["schemas"][name]


@pytest.mark.parametrize(
    ("change", "promise"),
    [
        (lambda d: d["paths"].pop("/admin/v1/me"), "GET /admin/v1/me"),
        (
            lambda d: schema(d, "NewKey")["properties"].pop("weight"),
            "POST /admin/v1/keys body.weight: number",
        ),
        (
            lambda d: schema(d, "NewKey")["required"].append("tenant"),
            "POST /admin/v1/keys body needs name",
        ),
        (
            lambda d: schema(d, "KeyOut")["properties"]["id"].update(type="integer"),
            "GET /admin/v1/keys 200.data[].id: string",
        ),
        (
            lambda d: schema(d, "Scope")["enum"].remove("inference"),
            "POST /admin/v1/keys body.scopes[] = inference",
        ),
        (
            lambda d: d["paths"]["/admin/v1/audit"]["get"]["parameters"][0].update(required=True),
            "GET /admin/v1/audit needs nothing",
        ),
    ],
)
def test_a_break_in_a_document_is_found(document, change, promise):
    changed = deepcopy(document)
    change(changed)
    assert promise in broken(promised("admin-api"), document_lines(changed))


def test_an_addition_breaks_nothing(document):
    changed = deepcopy(document)
    changed["paths"]["/new"] = changed["paths"]["/admin/v1/keys"]
    schema(changed, "NewKey")["properties"]["colour"] = {"type": "string"}
    schema(changed, "NewKey")["required"].remove("name")
    schema(changed, "Scope")["enum"].append("new")
    assert broken(promised("admin-api"), document_lines(changed)) == []


def test_a_lost_flag_choice_or_alias_is_found(monkeypatch):
    fields = {name: copy(f) for name, f in Settings.model_fields.items() if name != "revision"}
    fields["device"].annotation = str
    monkeypatch.setattr(surface, "Settings", SimpleNamespace(model_fields=fields))
    monkeypatch.setattr(surface, "ALIASES", {})
    lost = broken(promised("flags"), surface.flag_lines())
    assert {"--revision", "--device = cpu", "--tp means --tp-size"} <= set(lost)


def test_a_lost_command_or_a_newly_required_option_is_found():
    root = typer.main.get_command(create_app())
    del root.commands["keys"].commands["rotate"]
    root.commands["usage"].params[0].required = True
    lost = broken(promised("commands"), command_lines(root))
    assert {"appliance keys rotate <1>", "appliance usage needs nothing"} <= set(lost)


def test_a_lost_method_or_a_new_argument_is_found(monkeypatch):
    monkeypatch.delattr(appliance.Runtime, "shutdown")
    monkeypatch.setattr(appliance.Runtime, "encode", lambda self, model, prompt: None)
    lost = broken(promised("python"), SURFACES["python"]())
    moved = "Runtime.encode(prompt) is at 1"
    assert {"Runtime.shutdown", "Runtime.encode needs prompt", moved} <= set(lost)


def test_generating_again_hides_no_break(tmp_path):
    extend("some", ["a", "f needs x"], tmp_path)
    today = ["b", "f needs x y"]
    extend("some", today, tmp_path)
    assert "b" in promised("some", tmp_path)
    assert broken(promised("some", tmp_path), today) == ["a", "f needs x"]
