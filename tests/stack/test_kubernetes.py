"""The Helm chart, as a real API server reads it and as the product does. No pod is run."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from appliance import __version__
from appliance.config.errors import StartError
from appliance.config.ranks import local_ranks
from appliance.config.sources import read_settings
from appliance.launch.host import Port
from appliance.launch.worker_node import answer_probes
from appliance.protocol.supervisor_status import SupervisorStatus
from tests.support.server import ROOT, Server, bearer, free_port, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long]
CHART = ROOT / "ops/kubernetes"
MONITORED = {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
FORMS = {
    "default": {},
    "cpu": {"gpus": 0, "replicas": 1, "secretName": "mine"},
    "hpa": MONITORED | {"autoscaling": {"enabled": True}, "grpc": True},
    "keda": MONITORED | {"autoscaling": {"enabled": True, "prometheusUrl": "http://prom:9090"}},
    "multi-node": MONITORED | {"nodes": 3, "gpus": 8, "flags": {"tp-size": 8, "pp-size": 3}},
    "everything": {
        "nodes": 2,
        "gpus": 2,
        "grpc": True,
        "image": {"repository": "example.com/a", "tag": "1.10", "pullSecrets": [{"name": "pull"}]},
        "flags": {
            "model-path": "org/name: #1",
            "max-total-tokens": 2_000_000,
            "log-requests": True,
            "trusted-network": ["10.0.0.0/8", "10.1.0.0/16"],
            "preferred-sampling-params": {"top_p": 0.9},
        },
        "drain": {"seconds": 120},
        "storage": {
            "data": {"className": "fast"},
            "models": {"existingClaim": "models"},
            "shared": {"existingClaim": "nfs"},
        },
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
        "resources": {"limits": {"memory": "64Gi"}},
        "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"gpu": "h100"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "runtimeClassName": "nvidia",
    },
}
# The fields that we use of two operators' resources, from their references. Others are refused.
CUSTOM = {
    ("monitoring.coreos.com", "v1", "ServiceMonitor"): {
        "jobLabel": "string",
        "selector": {"matchLabels": "strings"},
        "endpoints": [
            dict.fromkeys(["port", "path", "interval"], "string")
            | {"authorization": {"credentials": {"name": "string", "key": "string"}}}
        ],
    },
    ("keda.sh", "v1alpha1", "ScaledObject"): {
        "scaleTargetRef": dict.fromkeys(["apiVersion", "kind", "name"], "string"),
        "minReplicaCount": "integer",
        "maxReplicaCount": "integer",
        "advanced": {
            "horizontalPodAutoscalerConfig": {
                "behavior": {"scaleDown": {"stabilizationWindowSeconds": "integer"}}
            }
        },
        "triggers": [{"type": "string", "metadata": "strings"}],
    },
}


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.venv/kubernetes/bin'}:{os.environ['PATH']}")
    assert found, f"{name} is missing: run `tests/stack/install-programs long`"
    return found


def schema(shape):
    if isinstance(shape, dict):
        return {"type": "object", "properties": {k: schema(v) for k, v in shape.items()}}
    if isinstance(shape, list):
        return {"type": "array", "items": schema(shape[0])}
    strings = {"type": "object", "additionalProperties": {"type": "string"}}
    return strings if shape == "strings" else {"type": shape}


def definition(stateful_set, version, kind, spec):
    plural = f"{kind.lower()}s"
    shape = {"openAPIV3Schema": schema({"spec": spec})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{stateful_set}"},
        "spec": {
            "group": stateful_set,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": shape}],
        },
    }


class Cluster(ExitStack):
    """etcd and kube-apiserver on the loopback address. Its clients know no other server."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._config = folder / "kubeconfig"

    def start(self):
        folder = self._folder
        token = secrets.token_hex(16)
        port = free_port()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd --unsafe-no-fsync --initial-cluster=default={peer}",
            f"--listen-client-urls={store} --advertise-client-urls={store}",
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={store} --cert-dir={folder} --token-auth-file={folder}/tokens",
            f"--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}",
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24",
            f"--service-account-key-file={folder}/key --service-account-issuer=test",
            f"--service-account-signing-key-file={folder}/key --authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount,RuntimeClass",  # Nothing makes those here.
        )
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        context = {"cluster": "test", "user": "test", "namespace": "llm"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        self._config.touch(mode=0o600)
        self._config.write_text(json.dumps(config))
        wait_for(lambda: not self.run("kubectl", "get", "--raw=/readyz").returncode, 120)
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        space = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": "llm", "labels": labels},
        }
        definitions = [definition(*names, spec) for names, spec in CUSTOM.items()]
        assert not self.errors([space, *definitions], dry_run="none")
        assert not self.run("kubectl", "wait", "crd", "--all", "--for=condition=Established").stderr

    def run(self, name, *args, text=""):
        return subprocess.run(
            [program(name), f"--kubeconfig={self._config}", *map(str, args)],
            input=text,
            env={"HOME": str(self._folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    def helm(self, verb, values, *more):
        names = [] if verb == "lint" else ["llm"]
        return self.run("helm", verb, *names, CHART, "--values=-", *more, text=json.dumps(values))

    def render(self, values):
        done = self.helm("template", values)
        assert not done.returncode, done.stderr
        return [*filter(None, yaml.safe_load_all(done.stdout))]

    def errors(self, objects, dry_run="server"):
        """The API server's errors. Each set's pod is sent too, as templates get fewer checks."""
        text = yaml.safe_dump_all([*objects, *map(first_pod, of_kind(objects, "StatefulSet"))])
        flags = f"--dry-run={dry_run}", "--validate=strict", "--warnings-as-errors"
        done = self.run("kubectl", "apply", *flags, "--filename=-", text=text)
        return done.stderr or done.returncode

    def _spawn(self, name, *flags):
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        command = [program(name), *" ".join(flags).split()]
        process = self.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
        self.callback(process.kill)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module", params=FORMS)
def objects(request, cluster):
    return cluster.render(FORMS[request.param])


def of_kind(objects, kind):
    return [one for one in objects if one["kind"] == kind]


def container(stateful_set):
    (only,) = stateful_set["spec"]["template"]["spec"]["containers"]
    return only


def first_pod(stateful_set):
    template = stateful_set["spec"]["template"]
    name = stateful_set["metadata"]["name"]
    claims = [claim["metadata"]["name"] for claim in stateful_set["spec"]["volumeClaimTemplates"]]
    own = [{"name": n, "persistentVolumeClaim": {"claimName": f"{n}-{name}-0"}} for n in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": f"{name}-0"},
        "spec": template["spec"] | {"volumes": own + template["spec"]["volumes"]},
    }


def volume_at(stateful_set, path):
    (mount,) = (m for m in container(stateful_set)["volumeMounts"] if m["mountPath"] == str(path))
    return next(v for v in first_pod(stateful_set)["spec"]["volumes"] if v["name"] == mount["name"])


def settings_of(stateful_set, folder):
    """What the pod with the index 0 would read. Each secret's text ends in its key."""
    program_name, verb, *flags = container(stateful_set)["args"]
    assert (program_name, verb) == ("appliance", "serve")
    variables = {variable["name"] for variable in container(stateful_set)["env"]}
    for index, flag in enumerate(flags):
        assert set(re.findall(r"\$\((\w+)\)", flag)) <= variables & {"POD_INDEX"}
        name, value = flag.replace("$(POD_INDEX)", "0").split("=", 1)
        if name.endswith("-file"):
            items = volume_at(stateful_set, Path(value).parent)["secret"]["items"]
            (key,) = (item["key"] for item in items if item["path"] == Path(value).name)
            value = folder / key
            value.write_text(f"postgresql:///{key}" if "url" in key else key)
        flags[index] = f"{name}={value}"
    settings, notes = read_settings(flags, {})
    assert notes == []
    return settings


def selected(selector, things, labels):
    return [thing for thing in things if selector.items() <= labels(thing).items()]


def stateful_sets_of(objects, selector):
    stateful_sets = of_kind(objects, "StatefulSet")
    return selected(selector, stateful_sets, lambda g: g["spec"]["template"]["metadata"]["labels"])


def test_the_server_accepts_every_form(cluster, objects):
    assert not cluster.errors(objects)


def test_helm_lints_installs_and_upgrades_it(cluster):
    assert not cluster.helm("lint", {}, "--strict").returncode
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    try:
        for verb, form in ("install", "default"), ("upgrade", "keda"), ("upgrade", "multi-node"):
            done = cluster.helm(verb, FORMS[form])
            assert not done.returncode, done.stderr
    finally:
        cluster.run("helm", "uninstall", "llm")
    kept = cluster.run("kubectl", "get", "pvc,statefulset", "--output=name").stdout
    assert kept.split() == ["persistentvolumeclaim/llm-appliance-shared"]


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("startupProbe", "startProbe", "unknown field"),
        ("nvidia.com/gpu: 1", "nvidia.com/gpu: 0.5", "must be an integer"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        (
            "mountPath: /dev/shm\n          name: memory",
            "mountPath: /dev/shm\n          name: x",
            "Not found",
        ),
        ("jobLabel", "jobName", "unknown field"),
        ("threshold: '64'", "threshold: 64", "must be of type string"),
    ],
)
def test_a_planted_error_is_found(cluster, right, wrong, error):
    text = yaml.safe_dump_all(cluster.render(FORMS["keda"]))
    assert right in text
    assert error in cluster.errors([*yaml.safe_load_all(text.replace(right, wrong))])


def test_bad_values_are_refused(cluster, tmp_path):
    for values, error in [
        ({"replica": 3}, "replica"),
        ({"nodes": 0}, "nodes"),
        ({"flags": {"api_key": "x"}}, "flags.api-key is set by the chart"),
        ({"nodes": 2, "autoscaling": {"enabled": True}}, "set replicas"),
    ]:
        assert error in cluster.helm("template", values).stderr
    (stateful_set,) = of_kind(cluster.render({"flags": {"tp-sise": 2}}), "StatefulSet")
    with pytest.raises(StartError, match="did you mean --tp-size"):
        settings_of(stateful_set, tmp_path)


def test_flags_arrive_as_they_were_written(cluster, tmp_path):
    first = settings_of(of_kind(cluster.render(FORMS["everything"]), "StatefulSet")[0], tmp_path)
    for name, value in FORMS["everything"]["flags"].items():
        assert getattr(first, name.replace("-", "_")) == value


def test_flags_ports_volumes_and_drain_fit_the_product(objects, tmp_path):
    stateful_sets = of_kind(objects, "StatefulSet")
    dockerfile = (ROOT / "Dockerfile").read_text()
    first = settings_of(stateful_sets[0], tmp_path)
    ranks = []
    notice = container(stateful_sets[0])["lifecycle"]["preStop"]["sleep"]["seconds"]
    for number, stateful_set in enumerate(stateful_sets):
        settings = settings_of(stateful_set, tmp_path)
        own = container(stateful_set)
        pod = stateful_set["spec"]["template"]["spec"]
        assert (settings.nnodes, settings.node_rank) == (len(stateful_sets), number)
        assert (settings.dist_init_addr, settings.host) == (first.dist_init_addr, "0.0.0.0")
        here = local_ranks(settings)
        ranks += here
        assert len(here) == own["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
        served = {"data": settings.port, "admin": settings.admin_port, "grpc": settings.grpc_port}
        assert all(port["containerPort"] == served[port["name"]] for port in own["ports"])
        assert f"USER {pod['securityContext']['runAsUser']}:" in dockerfile
        assert re.findall(r"HF_HOME=(\S+)", dockerfile)[0] == "/models"
        assert "persistentVolumeClaim" in volume_at(stateful_set, "/models")
        data = volume_at(stateful_set, settings.data_dir)["persistentVolumeClaim"]["claimName"]
        assert data.endswith(first_pod(stateful_set)["metadata"]["name"])
        assert volume_at(stateful_set, "/dev/shm")["emptyDir"]["medium"] == "Memory"
        assert pod["terminationGracePeriodSeconds"] >= notice + first.drain_timeout + 10
        if number:
            assert own["lifecycle"]["preStop"]["sleep"]["seconds"] >= notice + first.drain_timeout
            assert not any("secret" in volume for volume in pod["volumes"])
    assert [rank.parallel.rank for rank in ranks] == [*range(first.tp_size * first.pp_size)]
    shared = volume_at(stateful_sets[0], first.shared_dir)["persistentVolumeClaim"]["claimName"]
    claims = {c["metadata"]["name"]: c["spec"] for c in of_kind(objects, "PersistentVolumeClaim")}
    assert shared == "nfs" or claims[shared]["accessModes"] == ["ReadWriteMany"]
    assert (first.admin_host, first.database) == ("0.0.0.0", "postgresql:///database-url")
    assert first.api_key.get_secret_value() == "api-key"
    assert first.admin_api_key.get_secret_value() == "admin-api-key"


def test_each_object_finds_what_it_names(objects, tmp_path):
    stateful_sets = of_kind(objects, "StatefulSet")
    services = of_kind(objects, "Service")
    first = settings_of(stateful_sets[0], tmp_path)
    name = stateful_sets[0]["metadata"]["name"]
    for service in services:
        is_headless = service["spec"].get("clusterIP") == "None"
        assert (
            stateful_sets_of(objects, service["spec"]["selector"])
            == stateful_sets[: None if is_headless else 1]
        )
        ports = {port["name"] for port in container(stateful_sets[0])["ports"]}
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= ports
    (names,) = (
        s for s in services if s["metadata"]["name"] == stateful_sets[0]["spec"]["serviceName"]
    )
    assert (names["spec"]["clusterIP"], names["spec"]["publishNotReadyAddresses"]) == ("None", True)
    if stateful_sets[1:]:
        assert first.dist_init_addr.startswith(f"{name}-0.{names['metadata']['name']}:")
    (budget,) = of_kind(objects, "PodDisruptionBudget")
    assert stateful_sets_of(objects, budget["spec"]["selector"]["matchLabels"]) == stateful_sets
    for monitor in (one["spec"] for one in of_kind(objects, "ServiceMonitor")):
        (endpoint,) = monitor["endpoints"]
        wanted = monitor["selector"]["matchLabels"]
        (service,) = selected(wanted, services, lambda one: one["metadata"]["labels"])
        assert (
            [port["name"] for port in service["spec"]["ports"]] == [endpoint["port"]] == ["admin"]
        )
        assert service["metadata"]["labels"][monitor["jobLabel"]] == "appliance"
        assert endpoint["authorization"]["credentials"] == {
            "name": volume_at(stateful_sets[0], "/secrets")["secret"]["secretName"],
            "key": first.metrics_api_key.get_secret_value(),
        }
        for scaler in of_kind(objects, "ScaledObject"):
            labels = re.findall("{(.*?)}", scaler["spec"]["triggers"][0]["metadata"]["query"])
            assert set(labels) == {f'namespace="llm",service="{service["metadata"]["name"]}"'}
    scalers = of_kind(objects, "ScaledObject") + of_kind(objects, "HorizontalPodAutoscaler")
    assert [s["spec"]["scaleTargetRef"]["name"] for s in scalers] == [name] * len(scalers)
    assert ("replicas" in stateful_sets[0]["spec"]) != bool(scalers)


def test_the_probes_and_metrics_exist(cluster, tiny, tmp_path):
    def statuses(stateful_set, url):
        probes = [
            probe for name, probe in container(stateful_set).items() if name.endswith("Probe")
        ]
        assert {probe["httpGet"]["port"] for probe in probes} == {"data"}
        return [httpx.get(url + probe["httpGet"]["path"]).status_code for probe in probes]

    split = cluster.render(FORMS["multi-node"])
    (first, second, _) = of_kind(split, "StatefulSet")
    (monitor,) = of_kind(split, "ServiceMonitor")
    with Server(tiny, tmp_path, "--metrics-api-key", "scrape") as server:
        assert statuses(first, server.url) == [200] * 3
        path = monitor["spec"]["endpoints"][0]["path"]
        text = httpx.get(server.admin_url + path, headers=bearer("scrape")).text
    named = re.findall(r"sglang:\w+", str([cluster.render(FORMS[f]) for f in ("hpa", "keda")]))
    assert len(named) == 4
    assert set(named) <= set(re.findall(r"^([\w:]+)\{", text, re.M))

    port = Port("127.0.0.1", 0, "--port")
    processes = SimpleNamespace(supervisor_status=SupervisorStatus("starting"))
    answer_probes(port, processes)
    assert statuses(second, port.url) == [503, 503, 200]
    processes.supervisor_status = SupervisorStatus("ready")
    assert statuses(second, port.url) == [200] * 3
