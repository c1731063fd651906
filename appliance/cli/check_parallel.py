"""`appliance check-parallel`: compares a model on several GPUs with the same on one."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from appliance.cli.output import report_checks
from appliance.cli.parallel_workloads import generate_samples, mean_difference
from appliance.config.errors import StartError
from appliance.config.flag_names import flag
from appliance.config.sources import read_settings
from appliance.runtime import Runtime, ServerError

# The settings of `serve` that both servers take. None of them reaches a server's data or ports.
_MODEL_SETTINGS = (
    *("model_path", "tokenizer_path", "revision", "download_dir", "trust_remote_code"),
    *("json_model_override_args", "language_model_only", "context_length"),
    *("device", "base_gpu_id", "dtype", "quantization", "kv_cache_dtype"),
    *("mem_fraction_static", "gpu_memory_utilization", "max_total_tokens"),
    *("max_running_requests", "chunked_prefill_size", "watchdog_timeout", "log_level"),
)
_PARALLEL_SETTINGS = "tp_size", "pp_size", "ep_size", "attn_dp_size", "gpu_id_step", "dist_timeout"
# Of the mean difference between two servers' logprobs. Ranks add in another order than one does.
_FLOAT32_LIMIT = 0.001
_ROUNDED_LIMIT = 0.1
_Flags = dict[str, Any]


def compare_with_one_rank(args: Sequence[str]) -> None:
    """Runs both servers, and reports each check. `args` are the command's."""
    as_json = "--json" in args
    model, parallel = _read_flags([word for word in args if word != "--json"])
    layout = " ".join(f"{flag(name)} {value}" for name, value in parallel.items())
    with _serving(layout, model | parallel) as server:
        info = _get(server, "/server_info").json()
        samples = generate_samples(server, info["max_req_input_len"])
        metrics = _get(server, "/metrics").text
    with _serving("one rank", model | {"disable_cuda_graph": True}) as reference:
        differences = {name: mean_difference(reference, each) for name, each in samples.items()}

    is_rounded = info["dtype"] != "float32" or info["quantization_methods"]
    limit = _ROUNDED_LIMIT if is_rounded or "kv_cache_dtype" in model else _FLOAT32_LIMIT
    checks = {
        "ranks": partial(check_ranks, metrics, f"{layout} on {info['device']}, {info['dtype']}"),
        "cuda graphs": partial(check_graphs, metrics, on_gpu=info["device"] == "cuda"),
    }
    checks |= {name: partial(check_logprobs, each, limit) for name, each in differences.items()}
    report_checks(checks, as_json)


def check_ranks(metrics: str, description: str) -> str:
    """Checks that no process restarted, which a request survives and so would not show."""
    restarts = +_counts(metrics, "appliance_restarts_total", "role")
    if restarts:
        raise StartError(
            f"{description}: the {min(restarts)} restarted, so a rank died or hung: "
            "run this again with NCCL_DEBUG=INFO and --log-level info"
        )
    return description


def check_graphs(metrics: str, *, on_gpu: bool) -> str:
    """Checks that both decodes and prefills ran from CUDA graphs."""
    if not on_gpu:
        return "not checked, since the CPU has none"
    steps = _counts(metrics, "sglang:cuda_graph_passes_total", "mode")
    decodes = steps["decode_cuda_graph"]
    prefills = steps["prefill_cuda_graph"]
    found = f"{decodes} decode and {prefills} prefill steps of {steps.total()} had graphs"
    if not (decodes and prefills):
        raise StartError(f"{found}: use 16 bits, and a GPU of Ampere or later for each rank")
    return found


def check_logprobs(difference: float, limit: float) -> str:
    """Checks that logprobs differ by no more than rounding."""
    found = f"logprobs differ from one rank's by {difference:.2g} on average (limit {limit})"
    if not difference <= limit:  # It may be NaN.
        raise StartError(f"{found}: unless --dtype float16 passes, do not serve with these sizes")
    return found


def _read_flags(args: Sequence[str]) -> tuple[_Flags, _Flags]:
    """The model's settings and the parallel ones, from wherever `serve` would take them."""
    on_line, _ = read_settings(["--env-file", os.devnull, *args], {})
    if others := on_line.model_fields_set - {*_MODEL_SETTINGS, *_PARALLEL_SETTINGS}:
        raise StartError(
            f"check-parallel does not take {flag(min(others))}: leave it out. It takes "
            f"{', '.join(map(flag, _PARALLEL_SETTINGS + _MODEL_SETTINGS))}"
        )
    settings, notes = read_settings(args, os.environ)
    for note in notes:
        print(note, file=sys.stderr)
    given = settings.model_dump(mode="json", exclude_defaults=True)
    model = {name: given[name] for name in _MODEL_SETTINGS if name in given}
    parallel = {name: given[name] for name in _PARALLEL_SETTINGS if name in given}
    if settings.tp_size * settings.pp_size > 1:
        return model, parallel
    if "tp_size" in on_line.model_fields_set:
        raise StartError("--tp-size 1 leaves nothing to compare: pass 2 or more, or --pp-size")
    return model, {"tp_size": 2} | parallel


@contextmanager
def _serving(name: str, flags: _Flags) -> Iterator[Runtime]:
    print(f"Starting a server with {name}; a first start takes minutes", file=sys.stderr)
    try:
        with Runtime(**flags) as server:
            yield server
    except (ServerError, httpx.HTTPError) as error:
        raise StartError(f"the server with {name} failed: {error}") from None


def _get(server: Runtime, path: str) -> httpx.Response:
    headers = {"Authorization": f"Bearer {server.api_key}"}
    return httpx.get(server.url + path, headers=headers, trust_env=False).raise_for_status()


def _counts(metrics: str, name: str, label: str) -> Counter[str]:
    """A Prometheus counter's values, by one of its labels."""
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name == name:
                counts[sample.labels[label]] += int(sample.value)
    return counts
