"""Real Prometheus, on the shipped config and rules, answers every query of every dashboard."""

import json
import math
import re
import shutil
import subprocess
import threading

import httpx
import pytest

from tests.support.adapters import save_adapter
from tests.support.server import ROOT, Server, bearer, free_port, wait_for

pytestmark = pytest.mark.stack
CONFIG = ROOT / "ops/prometheus"
VARIABLES = {"$instance": ".*", "$model": "tiny", "$__rate_interval": "1m", "$__range": "5m"}


def queries():
    for path in sorted((ROOT / "ops/grafana/dashboards").glob("*.json")):
        board = json.loads(path.read_text())
        targets = [target for panel in board["panels"] for target in panel["targets"]]
        for target in targets + board["annotations"]["list"]:
            query = target["expr"]
            for variable, value in VARIABLES.items():
                query = query.replace(variable, value)
            yield query


def test_the_alerts():
    subprocess.run(["promtool", "test", "rules", "alerts.test.yml"], cwd=CONFIG, check=True)


def test_every_panel_and_annotation_has_data(tiny, tmp_path):
    (tmp_path / "key").write_text("scrape-key")
    flags = ["--metrics-api-key-file", tmp_path / "key", "--max-loaded-loras", 1]
    flags += ["--served-model-name", "tiny", "--max-loras-per-batch", 1, "--lora-paths"]
    flags += [f"{name}={save_adapter(tiny, tmp_path / name, ord(name))}" for name in "ab"]
    with Server(tiny, tmp_path, *flags) as server:
        config = shutil.copytree(CONFIG, tmp_path / "prometheus") / "prometheus.yml"
        text = config.read_text().replace(
            "appliance:30001", server.admin_url.removeprefix("http://")
        )
        config.write_text(text.replace("/secrets/key", str(tmp_path / "key")))
        address = f"127.0.0.1:{free_port()}"
        server.admin.patch("/models/default", json={"prices": {"input": 1, "output": 2}})
        server.create("/tenants", name="team", spend_limit=100)
        key = server.new_key(tenant="team")
        done = threading.Event()
        flags = [
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path}/db",
            f"--web.listen-address={address}",
        ]

        def traffic():
            while not done.wait(0.2):
                server.generate(key, 40, 8)
                server.generate(key, 40, 9999)
                label = {"new_version": "next", "abort_all_requests": False}
                httpx.post(
                    f"{server.url}/update_weight_version",
                    json=label,
                    headers=bearer(server.admin_key),
                )
                for name in "ab":
                    server.post("/generate", input_ids=[7], lora_path=name)
                httpx.post(f"{server.url}/flush_cache", headers=bearer(server.admin_key))
                httpx.post(
                    f"{server.admin_url}/admin/v1/keys/{spare}/rotate",
                    headers=bearer(server.admin_key),
                )
                server.generate(key, 40, 8)

        def prometheus_api(path, **query):
            try:
                response = httpx.get(f"http://{address}/api/v1/{path}", params=query)
            except httpx.TransportError:
                return {}
            assert response.status_code in (200, 503), (query, response.text)
            return response.json()["data"] if response.is_success else {}

        def has_data(query):
            return any(
                not math.isnan(float(row["value"][1]))
                for row in prometheus_api("query", query=query).get("result", ())
            )

        spare = server.new_key()["id"]
        sender = threading.Thread(target=traffic)
        prometheus = subprocess.Popen(["prometheus", *flags])
        try:
            wait_for(lambda: has_data("appliance_restarts_total"))
            server.kill("engine")
            wait_for(lambda: server.restarts("engine"))
            sender.start()
            empty = {query for query in queries() if "appliance_gpu_" not in query}  # No GPU here.

            def all_answer():
                empty.difference_update([query for query in empty if has_data(query)])
                return not empty

            try:
                wait_for(all_answer, 90)
            finally:
                assert empty == set()
            of_all_models = set(
                re.findall(r'([\w:]+){instance=~"\.\*"(?!, model_name)', str([*queries()]))
            )
            assert "appliance_restarts_total" in of_all_models
            assert [n for n in of_all_models if has_data(n + '{model_name!=""}')] == []
            rules = prometheus_api("rules")["groups"][0]["rules"]
            assert "err" not in {rule["health"] for rule in rules}
            names = {
                word
                for rule in rules
                for word in re.findall(r"(?:sglang:|appliance_)\w+", rule["query"])
            }
            assert {name for name in names if not has_data(name)} == {
                "appliance_gpu_temperature_celsius"
            }
        finally:
            done.set()
            prometheus.terminate()
            prometheus.wait()
            if sender.is_alive():
                sender.join()
