"""`appliance check-parallel`, with CPU ranks."""

import json
import math

import pytest
from typer.testing import CliRunner

from appliance import Runtime
from appliance.cli import check_parallel
from appliance.cli.check_parallel import check_graphs, check_logprobs, check_ranks
from appliance.cli.main import create_app
from appliance.config.errors import StartError
from tests.support.server import command, environment
from tests.support.weights import perturbed


@pytest.mark.long
def test_two_ranks_pass_and_leave_the_users_data_alone(tiny, tmp_path):
    env = environment(APPLIANCE_DATA_DIR=str(tmp_path / "data"), APPLIANCE_MODEL_PATH=str(tiny))
    done = command("check-parallel", "--device", "cpu", "--json", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    details = {result["check"]: result["detail"] for result in json.loads(done.stdout)}
    assert details.pop("ranks") == "--tp-size 2 on cpu, float32"
    assert details.pop("cuda graphs").startswith("not checked")
    assert [detail.endswith("(limit 0.001)") for detail in details.values()] == [True] * 5
    assert not (tmp_path / "data").exists()


@pytest.mark.long
def test_ranks_that_compute_something_else_fail(tiny, tmp_path, monkeypatch):
    other = perturbed(tiny, tmp_path / "other", 0)
    metrics = []

    def start(**flags):
        return Runtime(**flags | ({"model_path": other} if "tp_size" in flags else {}))

    def as_on_a_gpu(text, on_gpu):
        metrics.append(text)
        return check_graphs(text, on_gpu=True)

    monkeypatch.setattr(check_parallel, "Runtime", start)
    monkeypatch.setattr(check_parallel, "check_graphs", as_on_a_gpu)
    args = ["check-parallel", str(tiny), "--device", "cpu", "--dtype", "bfloat16"]
    done = CliRunner().invoke(create_app(), args)
    verdicts = [line.split()[0] for line in done.stdout.splitlines()]
    assert (done.exit_code, verdicts) == (1, ["ok"] + ["FAIL"] * 6), done.stdout

    # The server's own metrics, as they would be with graphs, and after a restart.
    (text,) = metrics
    assert "had graphs" in check_graphs(text.replace('_none"', '_cuda_graph"'), on_gpu=True)
    restarts = 'appliance_restarts_total{role="engine"} '
    with pytest.raises(StartError, match="the engine restarted"):
        check_ranks(text.replace(f"{restarts}0", f"{restarts}1"), "")


def test_logprobs_that_are_not_numbers_fail():
    with pytest.raises(StartError, match="by nan"):
        check_logprobs(math.nan, 0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-format dummy", "does not take --load-format"),
        ("--disable-cuda-graph", "does not take --disable-cuda-graph"),
        ("--port 1", "does not take --port"),
        ("--tp 1", "nothing to compare"),
    ],
)
def test_a_flag_that_the_check_cannot_honour_is_refused(flags, message):
    with pytest.raises(StartError, match=message):
        CliRunner().invoke(create_app(), f"check-parallel {flags}", catch_exceptions=False)
