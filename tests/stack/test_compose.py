"""Both forms of the stack as Compose reads them: what one file names, another must provide."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from appliance.config.sources import read_settings
from tests.support.server import ROOT

pytestmark = pytest.mark.stack
FORMS = {"gpu": ["compose.yaml"], "cpu": ["compose.yaml", "ops/compose.cpu.yaml"]}
# Read from each pinned image's Dockerfile or docs: where it writes, and where it listens.
IMAGES = {
    "postgres:18.4": ("/var/lib/postgresql", {5432}),
    "prom/prometheus:v3.12.0": ("/prometheus", {9090}),
    "grafana/grafana:13.1.0": ("/var/lib/grafana", {3000}),
    "quay.io/jaegertracing/jaeger:2.19.0": (None, {4317, 4318, 16686}),
}


def resolve(folder, form, variables=""):
    (folder / ".env").write_text(variables)
    (folder / "ops").symlink_to(ROOT / "ops")
    shutil.copy(ROOT / "compose.yaml", folder)
    fetched = [path for path in (ROOT / ".venv/compose").rglob("docker-compose") if path.is_file()]
    files = [word for name in FORMS[form] for word in ("-f", name)]
    command = [*(fetched[:1] or ["docker", "compose"]), *files, "config", "--format", "json"]
    clean = {name: os.environ[name] for name in ("PATH", "HOME")}
    return json.loads(subprocess.check_output(command, cwd=folder, env=clean))["services"]


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def services(form, tmp_path_factory):
    return resolve(tmp_path_factory.mktemp("compose"), form)


@pytest.fixture(scope="module")
def files(services, tmp_path_factory):
    """Runs the `secrets` service's script. Maps a service's path to what it would find there."""
    volumes, maker = tmp_path_factory.mktemp("volumes"), services["secrets"]
    program, target = maker["command"]
    sources = {}
    for mount in maker["volumes"]:
        sources[mount["source"]] = volumes / Path(mount["target"]).relative_to(target)
        sources[mount["source"]].mkdir(mode=0o700)
    subprocess.run([ROOT / "ops/container" / program, volumes], check=True, umask=0o077)

    def find(service, path):
        (mount,) = (
            m for m in services[service]["volumes"] if Path(path).is_relative_to(m["target"])
        )
        found = Path(
            sources.get(mount["source"], mount["source"]), Path(path).relative_to(mount["target"])
        )
        # Each image runs as a user of its own.
        assert found.stat().st_mode & 0o004
        assert found.parent.stat().st_mode & 0o005 == 0o005
        return found

    find.again = lambda: subprocess.run([ROOT / "ops/container" / program, volumes], check=True)
    return find


def appliance_settings(services, files):
    variables = dict(services["appliance"]["environment"])
    for name in [name for name in variables if name.endswith("_FILE")]:
        variables[name] = str(files("appliance", variables[name]))
    settings, notes = read_settings([], variables)
    assert notes == []
    return settings


def listening(services, files, name):
    if name == "appliance":
        settings = appliance_settings(services, files)
        assert settings.host == settings.admin_host == "0.0.0.0"
        return {settings.port, settings.admin_port}
    return IMAGES[services[name]["image"]][1]


def assert_served(services, files, url, by=None):
    address = urlsplit(url)
    assert address.port in listening(services, files, by or address.hostname), url


def test_the_gpu_and_the_build(services, form):
    appliance, dockerfile = services["appliance"], (ROOT / "Dockerfile").read_text()
    assert ("nvidia" in str(appliance.get("deploy"))) == (form == "gpu")
    assert appliance["build"]["target"] == services["secrets"]["build"]["target"] == form
    stage = re.search(rf"^FROM \S+ AS {form}\n(.*?)(^FROM|\Z)", dockerfile, re.S | re.M)[1]
    volumes = set(json.loads(re.search("^VOLUME (.*)", stage, re.M)[1]))
    assert volumes == {m["target"] for m in appliance["volumes"] if not m.get("read_only")}
    for sources in re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.M):
        assert all((ROOT / source).exists() for source in sources.split())


def test_ports_volumes_and_health(services, files):
    for name, service in services.items():
        for port in service.get("ports", ()):
            assert port["host_ip"] == "127.0.0.1"
            assert port["target"] in listening(services, files, name)
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or (
                Path(mount["source"]).exists() and mount["read_only"]
            )
        if "build" not in service and (written := IMAGES[service["image"]][0]):
            assert any(
                m["target"] == written and not m.get("read_only") for m in service["volumes"]
            )
        for url in re.findall(r"http://[^']+", str(service.get("healthcheck"))):
            assert_served(services, files, url, by=name)
        for other, wait in service.get("depends_on", {}).items():
            assert wait["condition"] != "service_healthy" or services[other]["healthcheck"]["test"]
        if name != "secrets" and "-secrets" in str(service.get("volumes")):
            assert service["depends_on"]["secrets"]["condition"] == "service_completed_successfully"
    grace = int(services["appliance"]["stop_grace_period"].removesuffix("s"))
    assert grace >= appliance_settings(services, files).drain_timeout + 10


def test_the_appliance_reaches_postgres_and_jaeger(services, files):
    database, postgres = (
        urlsplit(appliance_settings(services, files).database),
        services["postgres"]["environment"],
    )
    assert_served(services, files, database.geturl())
    assert (database.username, database.path) == (
        postgres["POSTGRES_USER"],
        f"/{postgres['POSTGRES_DB']}",
    )
    assert database.password == files("postgres", postgres["POSTGRES_PASSWORD_FILE"]).read_text()
    assert_served(
        services, files, services["appliance"]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"]
    )


def test_prometheus_has_its_rules_its_target_and_its_key(services, files):
    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    path = files("prometheus", flags["--config.file"])
    config, settings = yaml.safe_load(path.read_text()), appliance_settings(services, files)
    assert all((path.parent / name).exists() for name in config["rule_files"])
    (job,) = config["scrape_configs"]
    assert job["static_configs"][0]["targets"] == [f"appliance:{settings.admin_port}"]
    key = files("prometheus", job["authorization"]["credentials_file"]).read_text()
    assert key == settings.metrics_api_key.get_secret_value()


def test_grafana_has_its_sources_its_dashboards_and_its_secrets(services, files):
    def provisioned(kind):
        return yaml.safe_load(
            files("grafana", f"/etc/grafana/provisioning/{kind}/appliance.yml").read_text()
        )

    sources, variables = (
        provisioned("datasources")["datasources"],
        services["grafana"]["environment"],
    )
    for source in sources:
        assert_served(services, files, source["url"])
    folder = files("grafana", provisioned("dashboards")["providers"][0]["options"]["path"])
    text = "".join(path.read_text() for path in folder.glob("*.json"))
    named = set(re.findall(r'"type": "(\w+)",\s*"uid": "(\w+)"', unquote(text)))
    assert named == {(source["type"], source["uid"]) for source in sources}
    assert files("grafana", variables["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).parent == folder

    paths = [files("grafana", path) for name, path in variables.items() if name.endswith("__FILE")]
    paths += [files("postgres", "/secrets/password"), files("prometheus", "/secrets/key")]
    secrets = [path.read_text() for path in paths]
    assert (len(set(secrets)), min(map(len, secrets))) == (4, 48)
    files.again()
    assert [path.read_text() for path in paths] == secrets


def test_a_users_variables_pass_through(tmp_path):
    lines = "HF_TOKEN=t\nAPPLIANCE_DTYPE=float16\nAPPLIANCE_PORT=1\nPUBLISH_DATA=0.0.0.0:8000\n"
    appliance = resolve(tmp_path, "gpu", lines)["appliance"]
    assert [
        appliance["environment"][n] for n in ("HF_TOKEN", "APPLIANCE_DTYPE", "APPLIANCE_PORT")
    ] == ["t", "float16", "30000"]
    assert [(port["host_ip"], port["published"]) for port in appliance["ports"]] == [
        ("0.0.0.0", "8000"),
        ("127.0.0.1", "30001"),
    ]
