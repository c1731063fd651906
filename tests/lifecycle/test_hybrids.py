"""A server of a hybrid model: its snapshots, as tenants, operators and `bench` see them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from appliance.bench.client import Api, Target
from appliance.bench.run import measure
from appliance.bench.workloads import WORKLOADS
from appliance.config.cache_groups import MAX_SNAPSHOT_LAG
from tests.support.engine import random_prompt
from tests.support.families import AWKWARD
from tests.support.hybrids import save_hybrid
from tests.support.metrics import scrape, value
from tests.support.server import KEY, Server, bearer, wait_for

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_hybrid(folder / "model", "qwen4 moe", max_position_embeddings=4096)
    with Server(folder / "model", folder, "--max-total-tokens", 8192) as running:
        yield running


def control(server, route, **body):
    server.http.post(route, json=body, headers=bearer(server.admin_key)).raise_for_status()


def test_tenants_share_no_snapshot_and_a_flush_frees_them(server):
    keys = server.new_key(), server.new_key()
    prompt = random_prompt(200, seed=1)
    replies = [server.generate(key, prompt, temperature=0).json() for key in keys * 2]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 176, 176]
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 1

    def num_cached():
        return value(scrape(server), "appliance_state_snapshots_cached")

    wait_for(lambda: num_cached() >= 2)
    control(server, "/flush_cache")
    wait_for(lambda: num_cached() == 0)
    assert server.generate(keys[0], prompt).json()["meta_info"]["cached_tokens"] == 0


def test_the_states_memory_is_in_the_log_the_metrics_and_the_status(server):
    metrics = scrape(server)
    num_snapshots = int(value(metrics, "appliance_state_snapshots"))
    assert f" sequences and {num_snapshots:,} snapshots in " in server.log
    state_bytes = server.get("/status")["memory"]["state"]
    assert value(metrics, "appliance_memory_bytes", use="state") == state_bytes > 0


def test_embeddings_are_refused_where_n_grams_need_tokens(server):
    hidden_size = AWKWARD["hidden_size"]
    response = server.http.post("/generate", json={"input_embeds": [[0.5] * hidden_size]})
    assert (response.status_code, "n-grams of tokens" in response.text) == (400, True)


def test_an_agents_next_turn_recomputes_only_its_last_tokens(server):
    sizes = {"shared_prefix": 0, "input_tokens": 300, "output_tokens": 90, "turn_tokens": 50}
    workload = replace(WORKLOADS["W10"], requests=2, turns=3, **sizes)
    target = Target(url=server.url, headers=bearer(KEY), api=Api.GENERATE, max_token_id=300)
    (run,) = asyncio.run(measure(target, {"W10": workload}, 1, []))["workloads"]["W10"]
    num_cached = run["cached_percent"] / 100 * (300 + 440 + 580)
    assert 390 + 530 - 2 * MAX_SNAPSHOT_LAG <= num_cached < 390 + 530


def test_a_request_outlasts_its_engine_and_a_release_of_memory(server):
    key = server.new_key()

    def generate():
        return server.generate(key, random_prompt(70, seed=2), 1500, temperature=0).json()

    def await_more_tokens():
        def count():
            return sum(one["completion_tokens"] for one in server.get("/requests")["data"])

        before = count()
        wait_for(lambda: count() > before + 60)

    expected = generate()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(generate)
        await_more_tokens()
        server.children()["engine"].kill()
        wait_for(lambda: server.restarts("engine"), 200)
        await_more_tokens()
        control(server, "/pause_generation", mode="retract")
        control(server, "/release_memory_occupation", tags=["kv_cache"])
        control(server, "/resume_memory_occupation")
        control(server, "/continue_generation")
        assert not reply.done()
    assert reply.result()["output_ids"] == expected["output_ids"]
