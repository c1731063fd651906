"""Each word of a command line is read as the user meant it, or is refused."""

import shlex

import pytest

from appliance.config.errors import StartError
from appliance.config.flag_names import flag
from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import SGLANG_FLAGS
from appliance.config.sources import read_settings

MODEL = "Qwen/Qwen3-8B"
OUR_SWITCHES = [name for name, field in Settings.model_fields.items() if field.annotation is bool]
SGLANG_EXAMPLES = """
--enable-metrics --enable-cache-report --enable-priority-scheduling --enable-mixed-chunk
--enable-lora --page-size 1 --schedule-policy lpm --schedule-conservativeness 0.3
--attention-backend fa3 --sampling-backend pytorch --torch-compile-max-bs 8 --disable-flashinfer
--enable-mla --attention-reduce-in-fp32 --lora-backend triton --enable-p2p-check
--disable-custom-all-reduce --show-time-cost --disable-disk-cache --efficient-weight-load
--mamba-ssm-dtype float32 --mamba-scheduler-strategy extra_buffer --mamba-track-interval 256
--grammar-backend xgrammar --cpu-offload-gb 0
--enable-custom-logit-processor false --speculative-eagle-topk 1
--speculative-attention-mode decode --speculative-ngram-match-type BFS
--speculative-ngram-min-match-window-size 1 --speculative-ngram-max-match-window-size 12
--speculative-ngram-min-bfs-breadth 1 --speculative-ngram-max-bfs-breadth 10
--speculative-ngram-branch-length 18 --speculative-ngram-capacity 1000
--speculative-accept-threshold-single 1.0 --speculative-accept-threshold-acc 1
--hicache-write-policy write_back --hicache-io-backend kernel --hicache-mem-layout page_first
--disaggregation-transfer-backend nixl
--disaggregation-ib-device mlx5_0 --eplb-rebalance-layers-per-chunk 4 --eplb-algorithm auto
--enable-expert-distribution-metrics
"""
SGLANG_LISTS = ["--additional-ports 1 2", "--lora-target-modules q_proj v_proj"]


def read(line, **variables):
    environ = {f"APPLIANCE_{name}": value for name, value in variables.items()}
    return read_settings(shlex.split(line), environ)[0]


def refusal(line, **variables):
    with pytest.raises(StartError) as caught:
        read(line, **variables)
    return str(caught.value)


def test_the_model_may_follow_any_switch():
    for name in OUR_SWITCHES:
        for value, expected in ("", True), (" false", False), ("=No", False), (" 1", True):
            settings = read(f"{flag(name)}{value} {MODEL}")
            assert (getattr(settings, name), settings.model_path) == (expected, MODEL)


def test_the_model_may_follow_any_of_sglangs_flags():
    examples = [f"--{one.strip()}" for one in SGLANG_EXAMPLES.split("--")[1:]]
    for example in examples:
        assert read(f"{example} {MODEL}").model_path == MODEL, example
        assert read(example).model_path is None, example
    covered = {example.split()[0] for example in examples + SGLANG_LISTS}
    for name in set(map(flag, SGLANG_FLAGS)) - covered:
        assert "cannot be honoured" in refusal(f"{name} x")


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--port 1 {}", "port", 1),
        ("--port=1 {} --no-auth", "port", 1),
        ("--port 1 -- {}", "port", 1),
        ("--Tensor_Parallel_Size 2 {}", "tp_size", 2),
        ("--no_auth=true --model={}", "no_auth", True),
        ("--random-seed -5 {}", "random_seed", -5),
        ("--revision -a_B {}", "revision", "-a_B"),
        ("--revision=--a_B=c {}", "revision", "--a_B=c"),
        ("--revision '' {}", "revision", ""),
        ("--served-model-name='a b' {}", "served_model_name", ["a b"]),
        ("{} --served-model-name a org/b", "served_model_name", ["a", "org/b"]),
        ("--allowed-origin https://a {}", "allowed_origin", ["https://a"]),
        ("--allowed-origin a,b {} --allowed-origin c", "allowed_origin", ["a", "b", "c"]),
        ("{} --lora-paths a b", "lora_paths", [("a", "a", False), ("b", "b", False)]),
        ("--lora-paths=a=x {}", "lora_paths", [("a", "x", False)]),
        ("--lora-paths a=x --no-auth {}", "lora_paths", [("a", "x", False)]),
        ("{0} --model-path {0}", "model_path", MODEL),
    ],
)
def test_a_flag_and_the_model_are_both_read(line, name, value):
    settings = read(line.format(MODEL), MODEL_PATH="org/other")
    assert (getattr(settings, name), settings.model_path) == (value, MODEL)


@pytest.mark.parametrize("flags", ["--lora-paths a=x org/b=y", *SGLANG_LISTS])
@pytest.mark.parametrize("model", [MODEL, "gpt2", "./folder"])
def test_a_list_does_not_swallow_the_model(flags, model):
    assert read(flags).model_path is None
    assert read(f"{model} {flags}").model_path == model
    assert f"'{model}' may be the model or a value of" in refusal(f"{flags} {model}")


def test_a_list_beside_a_model_from_the_environment():
    assert len(read("--lora-paths org/a org/b", MODEL_PATH=MODEL).lora_paths) == 2
    assert "may be the model" in refusal(f"--lora-target-modules all {MODEL}", MODEL_PATH="a")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a b", "more than one word reads as the model ('a', 'b')"),
        ("a --model-path b", "('a', 'b')"),
        ("--model a --model-path b", "('a', 'b')"),
        ("a --no-auth flase", "('a', 'flase')"),
        ("a --allowed-origin b c", "repeat a flag for each of its values"),
        ("--no-auth=maybe", "--no-auth is 'maybe'"),
        ("--revision --no-auth", "--revision needs a value"),
        ("--attention-backend", "--attention-backend needs a value"),
        ("--lora-paths --no-auth", "--lora-paths needs a value"),
        ("--no-aut", "did you mean --no-auth"),
        ("--enable-metrics -port 2", "-port is not a setting: did you mean --port"),
        ("--revision -tp 2", "--revision needs a value"),
        ("--served-model-name a b", "'b' may be the model or a value of --served-model-name"),
        ("--additional-ports org/model", "'org/model' may be the model"),
        ("--lora-target-modules all runs/step=5", "'runs/step=5' may be the model"),
        ("--tp 0", "--tp is '0'"),
    ],
)
def test_a_word_with_no_place_is_refused(line, words):
    assert words in refusal(line)


def test_a_value_that_a_later_one_replaces_is_noted():
    settings, notes = read_settings(["--tp", "2", "--tp-size", "4"], {})
    assert (settings.tp_size, notes) == (4, ["--tp has no effect: a later --tp-size replaces it"])


@pytest.mark.parametrize("name", SECRETS)
def test_no_error_shows_a_secret(name, tmp_path):
    lines = ["{}x=s3cret", "{}x s3cret", "'{} s3cret'", "{} --s3cret", "{} 's3cret é'"]
    lines += ["a {} b s3cret", "a {}= s3cret", "{}-file s3cret"]
    for line in lines:
        assert "s3cret" not in refusal(line.format(flag(name))), line
    assert "s3cret" not in refusal("", **{f"{name.upper()}_FILE": "s3cret"})
    for value in "*s3cret", "!s3cret", "!s3cret!a", "[s3cret]", "'s3cret":
        file = tmp_path / "a.yaml"
        file.write_text(f"{name}: {value}")
        message = refusal(f"--config {file}")
        assert "s3cret" not in message
        assert "a.yaml line 1" in message
