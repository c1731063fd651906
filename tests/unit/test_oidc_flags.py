"""The flags of sign-in."""

import pytest

from appliance.config.errors import StartError
from appliance.config.oidc import oidc_config
from appliance.config.sources import read_settings

ON = "--oidc-issuer https://id.example.com/ --oidc-client-id console"


def test_the_secret_comes_from_a_file_and_is_never_shown(tmp_path):
    (tmp_path / "secret").write_text("s3cret\n")
    (tmp_path / "config.yaml").write_text("oidc-admin-group: 1234\noidc-scopes: email roles,a\n")
    environ = {"APPLIANCE_OIDC_CLIENT_SECRET_FILE": str(tmp_path / "secret")}
    settings, _ = read_settings([*ON.split(), "--config", str(tmp_path / "config.yaml")], environ)
    config = oidc_config(settings)
    assert (config.issuer, config.client_secret) == ("https://id.example.com", "s3cret")
    assert (config.admin_group, config.scopes) == ("1234", ["email", "roles", "a"])
    assert "s3cret" not in f"{settings.public()} {settings}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--oidc-issuer https://id.example.com", "needs --oidc-client-id"),
        ("--oidc-client-id console", "needs a valid --oidc-issuer"),
        (f"{ON} --oidc-issuer http://id.example.com", "must begin with https://"),
        (f"{ON} --oidc-issuer http://localhost.example.com", "must begin with https://"),
        (
            f"{ON} --oidc-issuer https://id.example.com/.well-known/openid-configuration",
            "leave out",
        ),
        (f"{ON} --oidc-session-ttl 0", "--oidc-session-ttl"),
    ],
)
def test_a_wrong_or_partial_setup_stops_the_start(line, message):
    with pytest.raises(StartError, match=message):
        read_settings(line.split(), {})
