"""The models in a key's own limits are those that the data port lists for it."""

import uuid

import pytest

from tests.support.server import bearer


@pytest.fixture(scope="module")
def alias(shared_server):
    shared_server.admin.put("/aliases/usable", json={"model": "tiny"}).raise_for_status()
    yield
    shared_server.admin.delete("/aliases/usable").raise_for_status()


@pytest.mark.parametrize(
    ("models", "tenant", "expected"),
    [
        (["default"], {}, {"tiny", "usable"}),
        (["usable", "not-yet"], {}, {"usable"}),
        (None, {"models": ["usable"]}, {"usable"}),
        (["tiny"], {"models": ["other"]}, set()),
        (["tiny"], {"spend_limit": "1"}, set()),  # The model has no prices.
    ],
)
def test_they_follow_the_key_and_its_tenant(server, alias, models, tenant, expected):
    name = server.create("/tenants", name=uuid.uuid4().hex, **tenant)["name"]
    headers = bearer(server.new_key(tenant=name, models=models)["secret"])
    own = server.admin.get("/me/limits", headers=headers).json()
    listed = server.http.get("/v1/models", headers=headers).json()["data"]
    assert {model["name"] for model in own["models"]} == {card["id"] for card in listed} == expected
    assert server.url.endswith(f":{own['data_port']}")
