"""A real OpenID Connect provider on loopback, and ways to sign in through it.

    with Provider() as provider, Server(model, folder, *provider.flags) as server:
        server.create("/tenants", name="search", lead_groups=["search-leads"])
        provider.set_account("ann", ["search-leads"])  # Her name is ann@example.com.
        with signed_in(server, "ann") as ann:
            ann.post("/keys", json={"name": "laptop"})

`tests/stack/install-programs` installs the provider, so its tests are `stack` or `long`.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

INSTALLED = Path(sys.prefix, "oidc")
CLIENT_ID = "appliance-console"
CLIENT_SECRET = "oidc-s3cret+/="
ADMIN_GROUP = "platform-admins"
SESSION_COOKIE = "appliance_session"


class Provider:
    """A running `oidc-provider`. `flags` make `appliance serve` use it."""

    def __init__(self):
        library = INSTALLED / "node_modules/oidc-provider/lib/index.js"
        assert library.exists(), "run tests/stack/install-programs"
        node = shutil.which("node", path=f"{INSTALLED / 'node/bin'}:{os.environ['PATH']}")
        script = Path(__file__).with_name("oidc_provider.mjs")
        self._process = subprocess.Popen(
            [node, script, library, CLIENT_ID, CLIENT_SECRET],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        ready = next(line for line in self._process.stdout if line.startswith("Listening at"))
        self.issuer = ready.split()[-1]
        self.flags = ["--oidc-issuer", self.issuer, "--oidc-client-id", CLIENT_ID]
        self.flags += ["--oidc-client-secret", CLIENT_SECRET, "--oidc-admin-group", ADMIN_GROUP]
        self._accounts = {}
        self._http = httpx.Client(base_url=self.issuer, timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()
        self.stop()

    def stop(self):
        self._process.kill()
        self._process.wait(30)
        self._process.stdin.close()
        self._process.stdout.close()

    def set_account(self, login, groups, **claims):
        """Adds or replaces an account. Its email is LOGIN@example.com, unless one is given."""
        self._accounts[login] = {"email": f"{login}@example.com", "groups": groups} | claims
        self._control(accounts=self._accounts)

    def rotate_key(self):
        """Signs with a new key from now on, and withdraws the old one."""
        self._control(rotate=True)

    @contextmanager
    def altering(self, **faults):
        """Changes the ID token's `claims` or `signature`, or `userinfo` or `discovery`."""
        self._control(faults=faults)
        try:
            yield
        finally:
            self._control(faults={})

    @contextmanager
    def down(self, outage="reset"):
        """Drops each connection meanwhile, or with "hang" never answers."""
        self._control(outage=outage)
        try:
            yield
        finally:
            self._control(outage=None)

    def _control(self, **changes):
        self._http.post("/control", json=changes).raise_for_status()


def authorize(client, url, login):
    """Logs in at a provider's authorization URL. Returns the callback's URL, not yet visited."""
    page = client.get(url, follow_redirects=True).raise_for_status()
    submitted = client.post(page.url, data={"login": login})
    return client.get(submitted.next_request.url).headers["location"]


def error_of(response):
    """The code with which a redirect to the console reports a failed sign-in, or None."""
    assert response.status_code == 302, response.text
    root, _, code = response.headers["location"].partition("#sign-in-error=")
    assert root == "../"
    return code or None


def sign_in(client, console_url, login):
    """Gives an httpx client a session's cookie and CSRF token. Returns any failure's code."""
    started = client.get(f"{console_url}/auth/login")
    if started.headers["location"].startswith("../"):
        return error_of(started)
    if code := error_of(client.get(authorize(client, started.headers["location"], login))):
        return code
    caller = client.get(f"{console_url}/admin/v1/me").raise_for_status().json()
    client.headers["X-CSRF-Token"] = caller["csrf_token"]
    return None


def new_client(server):
    """A client of the admin API that has no key."""
    return httpx.Client(base_url=f"{server.admin_url}/admin/v1", timeout=120, verify=False)


@contextmanager
def signed_in(server, login):
    """A client of the admin API with that account's session."""
    with new_client(server) as client:
        assert sign_in(client, server.admin_url, login) is None, server.log
        yield client


def sign_in_page(page, login):
    """Logs a Playwright page in at the provider's login page, and waits until it is back.

    The page must be there, or on its way. An unknown `login` comes back with `denied`.
    """
    page.wait_for_url("**/interaction/*")
    provider = page.url.partition("/interaction/")[0]
    page.get_by_label("Username").fill(login)
    page.get_by_role("button", name="Continue").click()
    page.wait_for_url(lambda url: not url.startswith(f"{provider}/"))
