"""The floor in the benchmarks' report, against arithmetic by hand."""

import json

import pytest
from msgspec.structs import replace

from appliance.bench.workloads import WORKLOADS
from ops.benchmarks import report

H100 = 3.0e12
LLAMA_WEIGHTS = 32 * 4096 * (6144 + 4096 + 3 * 14336)
LLAMA_HEAD = 128256 * 4096


@pytest.mark.parametrize(
    ("workload", "figure"), [("W1", 199), ("W3", 18970), ("W4", 88), ("W5", 6533)]
)
def test_bfloat16_has_the_manuals_figures(workload, figure):
    assert (
        round(report.floor(report.read_spec("llama-3.1-8b"), WORKLOADS[workload], H100)) == figure
    )


def test_one_stream_reads_the_codes_with_their_scales():
    step_bytes = LLAMA_WEIGHTS * (0.5 + 2.5 / 128) + 2 * LLAMA_HEAD + 256 * 32 * 4096
    floor = report.floor(report.read_spec("llama-3.1-8b-awq"), WORKLOADS["W1"], 4.3e12)
    assert floor == pytest.approx(4.3e12 / step_bytes, rel=1e-3)


def test_only_8_bit_activations_make_a_prompt_faster():
    def milliseconds(*model):
        return report.floor(report.read_spec(*model), WORKLOADS["W4"], H100)

    plain = milliseconds("llama-3.1-8b")
    saved = 1e3 * 4097 * 2 * LLAMA_WEIGHTS * (1 / 700e12 - 1 / 1300e12)
    assert milliseconds("llama-3.1-8b", "fp8") == pytest.approx(plain - saved)
    assert milliseconds("llama-3.1-8b-awq") == pytest.approx(plain)


def test_a_sliding_window_bounds_the_kv_reads_and_the_pairs():
    attention = replace(report.read_spec("llama-3.1-8b").layers[0].mixer, window=128)
    reads = 64 * 256 * 128 * 4096 / H100
    arithmetic = 64 * (1024 - 64) * 128 * 4 * 4096 / 700e12
    seconds = report.attention_seconds(attention, WORKLOADS["W5"], H100)
    assert seconds == pytest.approx(reads + arithmetic)


def test_a_table_has_the_ratio_and_the_share_of_each_workload_that_was_run(tmp_path, capsys):
    for server, milliseconds in ("appliance", 110), ("sglang", 220):
        results = {"workloads": {"W4": [{"ttft_ms": milliseconds}]}}
        (tmp_path / f"{server}-llama-3.1-8b.json").write_text(json.dumps(results))
    report.print_table(report.compare(tmp_path, "llama-3.1-8b", "h100"))
    assert capsys.readouterr().out.splitlines()[2:] == [
        " | W4 | 110 | 220 | 2.00x | 88.2 | 80% | ",
    ]
