"""The metrics of a real server, and the engine's estimates of a step's cost."""

import re

import msgspec
import pytest

from appliance.config.model import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, MoESpec
from appliance.config.quantization import QuantSpec, WeightFormat
from appliance.engine.costs import StepCost
from appliance.engine.monitor import MovingSum
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import Plan, Prefix
from tests.support.metrics import scrape, value
from tests.support.server import Server, bearer, endless_body, send_and_hold, wait_for

SGLANG = """
num_running_reqs num_queue_reqs num_running_reqs_offline_batch num_used_tokens token_usage
gen_throughput cache_hit_rate num_retracted_reqs num_paused_reqs num_retracted_requests_total
utilization max_running_requests_under_SLO queue_time_seconds_sum per_stage_req_latency_seconds_sum
max_total_num_tokens kv_used_tokens kv_available_tokens kv_evictable_tokens num_pages context_len
startup_available_gpu_memory_gb cuda_graph_passes_total prompt_tokens_total generation_tokens_total
cached_tokens_total num_requests_total num_aborted_requests_total time_to_first_token_seconds_sum
e2e_request_latency_seconds_sum inter_token_latency_seconds_sum prompt_tokens_histogram_sum
generation_tokens_histogram_sum uncached_prompt_tokens_histogram_sum http_requests_total
http_responses_total http_requests_active"""


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    flags = ["--max-running-requests-under-slo", 4, "--decode-log-interval", 10]
    with Server(endless, tmp_path_factory.mktemp("metrics"), *flags) as server:
        yield server


def test_counts_are_exact_through_a_restart_of_each_child(server):
    key = server.new_key(tenant='a"b\\c', requests_per_minute=4)
    for role in "front", "engine", "admin":
        assert server.generate(key, 40, 12, n=3).status_code == 200
        server.kill(role)
        wait_for(lambda role=role: server.restarts(role) and server.http.get("/ready").is_success)
    assert server.generate(key, 40, 10**6).status_code == 400
    server.create("/cache-flushes")
    server.http.post("/flush_cache", headers=bearer(server.admin_key))
    samples = scrape(server)
    public = scrape(server, private=False)
    usage = server.usage(key)

    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (120, 108)
    assert usage["cached_tokens"] == 39
    for kind, sglang_kind in (
        ("prompt", "prompt"),
        ("completion", "generation"),
        ("cached", "cached"),
    ):
        expected = usage[f"{kind}_tokens"]
        assert value(public, f"sglang:{sglang_kind}_tokens_total") == expected
        assert (
            value(samples, "appliance_tenant_tokens_total", tenant='a"b\\c', kind=kind) == expected
        )
    assert value(samples, "sglang:time_to_first_token_seconds_count") == 3
    assert value(samples, "sglang:inter_token_latency_seconds_count") == 108 - 9
    assert value(samples, "appliance_restarts_total") == 3
    assert value(samples, "appliance_tenant_refusals_total", reason="400") == 1
    assert value(samples, "appliance_admin_operations_total", action="cache.flush") == 2
    assert value(samples, "sglang:http_requests_active", endpoint="/generate") == 0
    assert not any({"tenant", "name", "key_id"} & sample.labels.keys() for sample in public)
    assert {f"sglang:{name}" for name in SGLANG.split()} <= {sample.name for sample in public}


def test_gauges_and_log_lines_follow_the_batch(server):
    with send_and_hold(server, endless_body(33)):
        wait_for(lambda: value(scrape(server), "sglang:gen_throughput") > 5)
        samples = scrape(server, private=False)
    assert value(samples, "sglang:num_running_reqs") == 1
    assert value(samples, "sglang:utilization") == 0.25
    pool = sum(
        value(samples, f"sglang:kv_{part}_tokens") for part in ("used", "evictable", "available")
    )
    assert pool == value(samples, "sglang:max_total_num_tokens")
    wait_for(lambda: value(scrape(server), "sglang:http_responses_total", status_code="499") == 1)
    wait_for(lambda: value(scrape(server), "sglang:num_aborted_requests_total") == 1)
    assert re.search(
        r"Prefill batch\. #new-seq: 1, #new-token: \d+, #cached-token: \d+, ", server.log
    )
    decodes = value(scrape(server), "appliance_step_rows_count", kind="decode")
    assert 0.6 * decodes / 10 <= server.log.count("Decode batch. #running-req: ") <= decodes / 10


@pytest.mark.parametrize(
    "name", ["appliance_flashinfer_plan_failures_total", "appliance_kv_clipped_values_total"]
)
def test_rare_events_are_shown_before_the_first(server, name):
    assert [sample.value for sample in scrape(server, private=False) if sample.name == name] == [0]


def test_no_caller_can_add_a_series(server):
    def flood(numbers):
        for n in numbers:
            server.http.request(["GET", "PURGE", "PATCH"][n % 3], f"/no/{n}")
            server.http.get(f"/v1/models/m{n}", headers={"x-custom-labels": f'{{"a": "{n}"}}'})
            server.http.post("/v1/completions", json={"model": f"m{n}", "prompt": "a"})
            server.http.post("/generate", headers=bearer(f"key{n}"))
            server.admin.get(f"/keys/k{n}")
        return len(scrape(server))

    assert flood(range(1)) == flood(range(1, 200))


def test_a_callers_request_id_is_kept_only_if_it_is_sane(server):
    def returned(offered):
        response = server.http.get("/v1/models", headers={"x-request-id": offered})
        return response.headers["x-request-id"]

    assert returned("gateway-1234") == "gateway-1234"
    assert re.fullmatch("[0-9a-f]{32}", returned('evil" level=ERROR'))


def test_a_window_forgets():
    window = MovingSum(10)
    for second in range(100, 130):
        window.add(7, second + 0.1)
    assert (window.per_second(129.999), window.total(135), window.total(139)) == (
        pytest.approx(7, 0.01),
        28,
        0,
    )


SMALL_LAYER = LayerSpec(mixer=AttentionSpec(2, 1, 2), mlp=MlpSpec(8))
SMALL_DECODER = DecoderSpec(
    vocab_size=10, hidden_size=4, layers=(SMALL_LAYER,) * 2, max_positions=99
)


def test_the_cost_of_a_step():
    spec = SMALL_DECODER
    cost = StepCost(spec, EngineInfo("cpu", "float32", 0, 100, 0, 0, 0, 3200, 0, 0, None, 0, 0))
    layers, head = 2 * (16 + 8 + 8 + 16 + 3 * 32), 40
    pairs = 9 + (3 + 4 + 5)  # One token at the end of nine, and the last three of five.
    assert cost.of(
        Plan(slots=[0, 1], query_lens=[1, 3], seq_lens=[9, 5], prefill_pages=[[1]]), 4
    ) == (
        4 * (layers + head) + 32 * (9 + 5),
        2 * (4 * layers + 2 * head) + pairs * 2 * 2 * 2 * 2 * 2,
    )


def test_each_module_costs_the_bytes_of_its_own_format():
    spec = SMALL_DECODER.with_layers([1], mlp=MoESpec(4, 4, 8))
    modules = {
        "model.layers.0.mlp.down_proj": WeightFormat(method="fp8"),
        "model.layers.1.mlp.experts.*.down_proj": WeightFormat(method="awq"),
    }
    quantized = msgspec.structs.replace(spec, quantization=QuantSpec(modules))
    info = EngineInfo("cpu", "float32", 0, 100, 0, 0, 0, 3200, 0, 0, None, 0, 0)
    plan = Plan(slots=[0], query_lens=[1], seq_lens=[9])
    size, flops = StepCost(spec, info).of(plan, 1)
    scales = 4 * 4 + 4 * 4 * 2.5  # Each of 4 rows has a float32, or a float16 and a zero point.
    saved = 32 * (4 - 1) + 4 * 32 * (4 - 0.5) - scales
    assert StepCost(quantized, info).of(plan, 1) == (pytest.approx(size - saved, abs=1), flops)


def test_a_shared_prefix_costs_one_reading():
    spec = SMALL_DECODER
    cost = StepCost(spec, EngineInfo("cpu", "float32", 0, 100, 0, 0, 0, 3200, 0, 0, None, 0, 0))
    plan = Plan(
        slots=[0, 0, 1, 2], query_lens=[1] * 4, seq_lens=[200, 201, 300, 400], draft_tokens={0: [7]}
    )
    size, flops = cost.of(plan, 4)
    plan.prefixes = [Prefix(128, [0, 1, 2, 3])]
    assert cost.of(plan, 4) == (size - 32 * 2 * 128, flops)


def test_the_cost_of_a_step_with_experts_and_a_window():
    spec = SMALL_DECODER.with_attention([0], window=4).with_layers(mlp=MoESpec(4, 2, 8))
    info = EngineInfo(
        "cpu",
        "float32",
        0,
        100,
        0,
        0,
        0,
        2400,
        0,
        0,
        None,
        0,
        0,
        group_tokens={"sliding_window": 50},
    )
    dense, experts, head = 2 * 48, 2 * 4 * 3 * 32, 40
    pairs = 9 + (3 + 4 + 5) + 4 + (3 + 4 + 4)
    assert StepCost(spec, info).of(
        Plan(slots=[0, 1], query_lens=[1, 3], seq_lens=[9, 5], prefill_pages=[[1]]), 4
    ) == (
        4 * (dense + experts * 15 // 16 + head) + 16 * (9 + 5 + 4 + 5),
        2 * (4 * (dense + experts // 2) + 2 * head) + pairs * 16,
    )
