"""Keys, public paths and CORS on the data port."""

import httpx
import pytest

from appliance.web.routing import new_router


@pytest.mark.parametrize(
    "headers", [{"X-API-Key": "test-key"}, {"Authorization": "bearer  test-key"}]
)
def test_ways_to_send_a_key(server, headers):
    assert httpx.get(f"{server.url}/v1/models", headers=headers).status_code == 200


def test_no_spelling_of_a_public_path_reaches_another_route(server):
    for path in "/health/../v1/models", "/health%2F..%2Fv1/models", "/healthz", "/v1/models/health":
        response = httpx.get(server.url + path, headers={"Host": "x/health?"})
        assert response.status_code in (401, 404)


def test_a_route_with_no_scope_cannot_be_declared():
    with pytest.raises(TypeError, match="declares no scope"):
        new_router().get("/open")(lambda: None)


@pytest.mark.parametrize(
    ("origin", "allowed"), [("https://app.example", True), ("https://x.example", False)]
)
def test_preflights_need_no_key_but_an_allowed_origin(server, origin, allowed):
    fields = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    response = httpx.options(f"{server.url}/generate", headers={"Origin": origin, **fields})
    assert (response.status_code == 200) == allowed
    assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)
