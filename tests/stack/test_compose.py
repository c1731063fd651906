"""Each form of the Compose stack, as Compose reads it: what one file names, another provides."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import pytest
import yaml

from appliance.config.sources import read_settings
from tests.support.adapters import save_adapter
from tests.support.gateways import VERSIONS, installed
from tests.support.server import ROOT, Server, bearer, free_port, wait_for

pytestmark = pytest.mark.stack
FORMS = {
    "gpu": [],
    "cpu": ["cpu"],
    "fleet-gpu": ["fleet"],
    "fleet-cpu": ["fleet", "cpu", "fleet-cpu"],
}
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
    files = ["--file=compose.yaml", *(f"--file=ops/compose.{name}.yaml" for name in FORMS[form])]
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
    volumes = tmp_path_factory.mktemp("volumes")
    maker = services["secrets"]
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


@pytest.fixture(scope="module")
def appliances(services, form):
    names = [name for name in services if name.startswith("appliance")]
    assert len(names) == (2 if "fleet" in form else 1)
    return names


def flags_of(service, name):
    return [word.split("=", 1)[1] for word in service["command"] if word.startswith(f"{name}=")]


def appliance_settings(services, files, service):
    variables = dict(services[service]["environment"])
    for name in [name for name in variables if name.endswith("_FILE")]:
        variables[name] = str(files(service, variables[name]))
    settings, notes = read_settings([], variables)
    assert notes == []
    return settings


def listening(services, files, name):
    if name == "gateway":
        assert flags_of(services[name], "--host") == ["0.0.0.0"]
        return set(map(int, flags_of(services[name], "--port")))
    if name.startswith("appliance"):
        settings = appliance_settings(services, files, name)
        assert settings.host == settings.admin_host == "0.0.0.0"
        return {settings.port, settings.admin_port}
    return IMAGES[services[name]["image"]][1]


def assert_served(services, files, url, by=None):
    address = urlsplit(url)
    assert address.port in listening(services, files, by or address.hostname), url


def test_the_gpu_and_the_build(services, form, appliances):
    target = form.removeprefix("fleet-")
    dockerfile = (ROOT / "Dockerfile").read_text()
    stage = re.search(rf"^FROM \S+ AS {target}\n(.*?)(^FROM|\Z)", dockerfile, re.S | re.M)[1]
    start_hours = re.search(r"^HEALTHCHECK .* --start-period=(\d+)h ", stage, re.M)[1]
    assert int(start_hours) >= 48  # 700 GB at 40 Mbit/s.
    volumes = set(json.loads(re.search("^VOLUME (.*)", stage, re.M)[1]))
    volumes |= {"/shared"} if "fleet" in form else set()
    for appliance in map(services.get, appliances):
        assert ("nvidia" in str(appliance.get("deploy"))) == (target == "gpu")
        assert appliance["environment"]["APPLIANCE_DEVICE"] == {"gpu": "cuda", "cpu": "cpu"}[target]
        assert appliance["build"] == services["secrets"]["build"]
        assert appliance["build"]["target"] == target
        assert volumes == {m["target"] for m in appliance["volumes"] if not m.get("read_only")}
    for sources in re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.M):
        assert all((ROOT / source).exists() for source in sources.split())


def test_ports_volumes_and_health(services, files, appliances):
    published = [port["published"] for one in services.values() for port in one.get("ports", ())]
    assert len(published) == len(set(published))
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
            # An appliance has the health check of its image.
            check = services[other].get("healthcheck", {"test": other in appliances})
            assert wait["condition"] != "service_healthy" or check["test"]
        if name != "secrets" and "-secrets" in str(service.get("volumes")):
            assert service["depends_on"]["secrets"]["condition"] == "service_completed_successfully"
    for name in appliances:
        grace = int(services[name]["stop_grace_period"].removesuffix("s"))
        assert grace >= appliance_settings(services, files, name).drain_timeout + 10


def test_each_appliance_reaches_postgres_and_jaeger(services, files, appliances):
    postgres = services["postgres"]["environment"]
    password = files("postgres", postgres["POSTGRES_PASSWORD_FILE"]).read_text()
    for name in appliances:
        database = urlsplit(appliance_settings(services, files, name).database)
        assert_served(services, files, database.geturl())
        assert (database.username, database.password, database.path) == (
            postgres["POSTGRES_USER"],
            password,
            f"/{postgres['POSTGRES_DB']}",
        )
        assert_served(services, files, services[name]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"])


def test_prometheus_has_its_rules_its_targets_and_its_key(services, files, appliances):
    path = files("prometheus", *flags_of(services["prometheus"], "--config.file"))
    config = yaml.safe_load(path.read_text())
    assert all((path.parent / name).exists() for name in config["rule_files"])
    (job,) = config["scrape_configs"]
    key = files("prometheus", job["authorization"]["credentials_file"]).read_text()
    for name, target in zip(appliances, job["static_configs"][0]["targets"], strict=True):
        settings = appliance_settings(services, files, name)
        assert target == f"{name}:{settings.admin_port}"
        assert key == settings.metrics_api_key.get_secret_value()
    del job["static_configs"][0]["targets"][1:]
    assert config == yaml.safe_load((path.parent / "prometheus.yml").read_text())


@pytest.mark.parametrize("form", ["fleet-gpu"], indirect=True)
def test_a_fleet_shares_one_folder_and_no_nodes_data_folder(services, files, appliances):
    def volume(name, setting):
        folder = str(getattr(appliance_settings(services, files, name), setting))
        return next(m["source"] for m in services[name]["volumes"] if m["target"] == folder)

    # The image's /data gives a new volume its owner, and so the first must mount it there too.
    assert {volume(n, "shared_dir") for n in appliances} == {volume(appliances[0], "data_dir")}
    assert len({volume(name, "data_dir") for name in appliances}) == 2
    gpus = [services[n]["deploy"]["resources"]["reservations"]["devices"] for n in appliances]
    assert [gpu["device_ids"] for (gpu,) in gpus] == [["0"], ["1"]]
    assert [services[name]["hostname"] for name in appliances] == appliances
    workers = flags_of(services["gateway"], "--worker")
    ports = (f"http://{n}:{appliance_settings(services, files, n).port}" for n in appliances)
    assert workers == [*ports]
    dockerfile = Path(services["gateway"]["build"]["context"], "Dockerfile").read_text()
    assert f"smg=={VERSIONS['smg']}\n" in dockerfile


@pytest.mark.long
def test_the_fleets_own_commands_let_each_key_through_and_nobody_else(tiny, postgres, tmp_path):
    """Its services as processes, with this host's addresses and folders in their commands."""
    services = resolve(tmp_path, "fleet-gpu")
    port = free_port()
    first = tmp_path / "a/data"
    flags = "--database-url", postgres.new_database(), "--shared-dir", first
    with ExitStack() as stack:
        a = stack.enter_context(Server(tiny, tmp_path / "a", *flags, key=None))
        (tmp_path / "b/data").mkdir(parents=True)
        copy = services["appliance-2"]["command"][-1].removesuffix("exec appliance serve")
        copy = copy.replace("/data/", f"{tmp_path}/b/data/").replace("/shared/", f"{first}/")
        subprocess.run(["sh", "-c", copy], check=True)
        b = stack.enter_context(Server(tiny, tmp_path / "b", *flags, key=None))
        words = " ".join(services["gateway"]["command"])
        words = words.replace("0.0.0.0", "127.0.0.1").replace("=8000", f"={port}")
        words = words.replace("http://appliance:30000", a.url)
        words = words.replace("http://appliance-2:30000", b.url)
        words += f" --prometheus-port={free_port()} --policy=round_robin --model=x,"
        command = [installed("smg"), ROOT / "ops/gateway/start.py", *words.split()]
        gateway = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(gateway.terminate)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))

        def healthy():
            with suppress(httpx.TransportError):
                return http.get("/readiness").json().get("healthy_workers")

        def complete(headers, **more):
            body = {"model": "default", "prompt": "a", "max_tokens": 2, **more}
            return http.post("/v1/completions", json=body, headers=headers).status_code

        wait_for(lambda: healthy() == 4)
        key = a.new_key()
        made = bearer((first / "api.key").read_text().strip())
        a.create("/adapters", name="x", source=str(save_adapter(tiny, first / "x")))
        wait_for(lambda: all(node["adapters_current"] for node in a.get("/nodes")["data"]))
        for headers, status in (made, 200), (bearer(key["secret"]), 200), ({}, 401):
            assert [complete(headers, lora_path="x") for _ in range(4)] == [status] * 4
        wait_for(lambda: all(node.log.count("/v1/completions") == 6 for node in (a, b)))
        wait_for(lambda: a.get("/usage", key_id=key["id"], model="x")["data"][0]["requests"] == 4)
        assert complete(made, model="x") == 200
        for headers in {}, bearer(a.admin_key):
            for method, path in ("GET", "/workers"), ("POST", "/flush_cache"):
                assert http.request(method, path, headers=headers).status_code == 401
        b.process.terminate()
        assert [complete(made) for _ in range(6)] == [200] * 6


def test_grafana_has_its_sources_its_dashboards_and_its_secrets(services, files):
    def provisioned(kind):
        return yaml.safe_load(
            files("grafana", f"/etc/grafana/provisioning/{kind}/appliance.yml").read_text()
        )

    sources = provisioned("datasources")["datasources"]
    variables = services["grafana"]["environment"]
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


@pytest.mark.parametrize(("line", "chosen"), [("", "all"), ("GPUS=", "all"), ("GPUS=2,3", "2,3")])
def test_the_container_has_all_gpus_unless_some_are_chosen(tmp_path, line, chosen):
    appliance = resolve(tmp_path, "gpu", f"{line}\n")["appliance"]
    (gpus,) = appliance["deploy"]["resources"]["reservations"]["devices"]
    assert gpus == {"driver": "nvidia", "device_ids": [chosen], "capabilities": ["gpu"]}


def test_a_users_variables_pass_through(tmp_path):
    lines = "HF_TOKEN=t\nAPPLIANCE_DTYPE=float16\nAPPLIANCE_PORT=1\nPUBLISH_DATA=0.0.0.0:8000\n"
    lines += "GATEWAY_MODELS=c,d\n"
    services = resolve(tmp_path, "fleet-gpu", f"{lines}APPLIANCE_MODEL_PATH=a/b\n")
    appliance = services["appliance"]
    assert services["appliance-2"]["environment"] == appliance["environment"]
    assert flags_of(services["gateway"], "--model") == ["default", "a/b", "c,d"]
    assert [
        appliance["environment"][n] for n in ("HF_TOKEN", "APPLIANCE_DTYPE", "APPLIANCE_PORT")
    ] == ["t", "float16", "30000"]
    assert [(port["host_ip"], port["published"]) for port in appliance["ports"]] == [
        ("0.0.0.0", "8000"),
        ("127.0.0.1", "30001"),
    ]
