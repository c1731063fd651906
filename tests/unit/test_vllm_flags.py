"""A launch line written for vLLM means the same here, or is refused whole, with the reasons."""

import shlex

import pytest

from appliance.cli.serve import read_launch_line
from appliance.config.command_line import Arity
from appliance.config.errors import StartError
from appliance.config.flag_names import flag
from appliance.config.flag_rules import Accepted, Refused
from appliance.config.ranks import local_ranks
from appliance.config.sources import read_settings
from appliance.config.vllm_flags import VLLM_FLAGS
from appliance.frontend.startup.model import read_model
from appliance.models.families import RERANKER_KEY
from tests.support.models import new_tokenizer, save_model

MODEL = "org/model"


def read(line, **variables):
    environ = {f"APPLIANCE_{name}": value for name, value in variables.items()}
    return read_settings(shlex.split(line), environ)


def refusal(line, **variables):
    with pytest.raises(StartError) as caught:
        read(line, **variables)
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32k", "--context-length 32000"),
        ("--max_model_len=32K", "--context-length 32768"),
        ("--max-model-len 32.3k", "--context-length 32300"),
        ("--max-model-len 1M", "--context-length 1048576"),
        ("--max-model-len auto", ""),
        ("--max-model-len -1", ""),
        ("--max-num-seqs 8", "--max-running-requests 8"),
        ("--max-num-batched-tokens 8K", "--chunked-prefill-size 8192"),
        ("-tp 2 -pp=3 -dp 4 -q fp8", "--tp-size 2 --pp-size 3 --dp-size 4 --quantization fp8"),
        ("--enable-auto-tool-choice --enable-prefix-caching -O3 -cc.mode=0", ""),
        ("--no-enable-prefix-caching", "--disable-radix-cache"),
        ("--no-async-scheduling", "--disable-overlap-schedule"),
        ("--enforce-eager --seed 0", "--disable-cuda-graph --random-seed 0"),
        ("--no-enforce-eager --no-trust-remote-code --no-enable-chunked-prefill", ""),
        ("--scheduling-policy priority", "--schedule-low-priority-values-first"),
        ("--scheduling-policy fcfs --generation-config auto", ""),
        ("--generation-config vllm", "--sampling-defaults openai"),
        (
            """--override-generation-config '{"top_k":2,"max_new_tokens":null,"do_sample":true}'""",
            """--preferred-sampling-params '{"top_k":2}'""",
        ),
        (
            """--lora-modules a=x '{"name":"b","path":"y","base_model_name":"m"}' --max-loras 2""",
            "--lora-paths a=x b=y --max-loras-per-batch 2",
        ),
        (
            """-sc '{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":4}'""",
            "--speculative-algorithm NGRAM --speculative-num-steps 5",
        ),
        (
            """--speculative-config '{"model":"a/b","revision":"v1"}'""",
            "--speculative-algorithm STANDALONE --speculative-draft-model-path a/b "
            "--speculative-draft-model-revision v1",
        ),
        (
            """--speculative-config '{"model":"a/b-EAGLE3"}'""",
            "--speculative-algorithm EAGLE3 --speculative-draft-model-path a/b-EAGLE3",
        ),
        (
            "--speculative_config.method qwen3_next_mtp --spec-tokens 2",
            "--speculative-algorithm NEXTN --speculative-num-steps 2",
        ),
        (
            """--hf-overrides '{"a":{"b":1}}' --hf-overrides.a.c_D=true --hf-overrides.e+ 1,x""",
            """--json-model-override-args '{"a":{"b":1,"c_D":true},"e":[1,"x"]}'""",
        ),
        (
            """--rope-scaling '{"factor":4}'""",
            """--json-model-override-args '{"rope_scaling":{"factor":4}}'""",
        ),
        (
            """--rope-scaling '{"factor":4}' --hf-overrides '{"a":1}'""",
            """--json-model-override-args '{"rope_scaling":{"factor":4},"a":1}'""",
        ),
        (
            """--spec-tokens 3 --speculative-config '{"method":"ngram"}'""",
            "--speculative-algorithm NGRAM --speculative-num-steps 3",
        ),
        ("--load-format fastsafetensors --model-impl vllm --kv-cache-dtype bfloat16", ""),
        ("--quantization auto_awq --runner pooling", "--quantization awq --is-embedding"),
        ("--task score -dcp 1 --mamba-ssm-cache-dtype float32", ""),
        ("""--allowed-origins '["a", "b"]'""", "--allowed-origin a,b"),
        (
            "-n 2 -r 1 --master-addr h --headless",
            "--nnodes 2 --node-rank 1 --dist-init-addr h:29501",
        ),
        ("--eplb-config.step_interval 9", "--eplb-rebalance-num-iterations 9"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--kv-events-config.enable_kv_cache_events true", "--kv-events-config.publisher zmq"),
    ],
)
def test_a_flag_means_what_ours_does(theirs, ours):
    expected = read(f"{MODEL} {ours}")[0].model_dump()
    assert read(f"{MODEL} {theirs}")[0].model_dump() == expected
    assert read(f"{theirs} {MODEL}")[0].model_dump() == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 4 -ep", "--tp 4 --ep 4"),
        ("-tp 2 -dp 4 --enable-expert-parallel", "--tp 8 --attn-dp-size 4 --ep 8"),
        ("-dp 2 --no-enable-expert-parallel", "--dp 2"),
    ],
)
def test_expert_parallelism_takes_the_same_gpus(theirs, ours):
    assert local_ranks(read(theirs)[0]) == local_ranks(read(ours)[0])


def test_no_flag_is_ignored_in_silence_or_swallows_the_model():
    for name, other in VLLM_FLAGS.items():
        words = {Arity.SWITCH: " ", Arity.ONE: " 7 ", Arity.MANY: "=7 "}[other.arity]
        line = f"{flag(name)}{words}{MODEL}"
        if isinstance(other.rule, Refused):
            assert refusal(line).startswith(f"{flag(name)} cannot be honoured")
        elif isinstance(other.rule, Accepted):
            settings, notes = read(line)
            assert settings.model_path == MODEL
            assert notes[0].startswith(f"{flag(name)} has no effect")


def test_what_differs_or_is_ignored_is_noted():
    _, notes = read("-sc.method ngram -sc.prompt_lookup_max 4")
    assert notes[0].startswith("prompt_lookup_max in -sc has no effect")


def test_either_name_in_a_higher_source_wins(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "model: org/model\nserved-model-name: [a, b]\nmax-model-len: 8k\n"
        "no-enable-prefix-caching: true\ngpu_memory_utilization: 0.5\n"
        "speculative-config: {method: eagle3, model: org/head, num_speculative_tokens: 2}\n"
    )
    settings, _ = read(f"--config {file}")
    assert (settings.served_model_name, settings.context_length) == (["a", "b"], 8000)
    assert (settings.disable_radix_cache, settings.draft_length) == (True, 2)
    settings, _ = read(
        f"--config {file} --mem-fraction-static 0.7 -sc.method ngram",
        ENABLE_PREFIX_CACHING="1",
        MAX_MODEL_LEN="auto",
        SERVED_MODEL_NAME="c,d",
    )
    assert (settings.served_model_name, settings.context_length) == (["c", "d"], None)
    assert (settings.disable_radix_cache, settings.mem_fraction_static) == (False, 0.7)
    assert settings.speculative_draft_model_path is None


def test_several_names_need_the_model():
    assert "ambiguous" in refusal("--served-model-name a 7")
    assert "ambiguous" in refusal(f"--served-model-name a {MODEL}", MODEL_PATH="org/other")
    assert read("--served-model-name a b a", MODEL_PATH=MODEL)[0].served_names(MODEL) == ["a", "b"]
    assert read("--served-model-name ''")[0].served_names(MODEL) == [MODEL]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-model-len 1.5K", "--max-model-len is '1.5K'"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization is '90'"),
        ("--enable-prefix-caching=maybe", "neither true nor false"),
        ("--generation-config ./folder", "choose one of auto, vllm"),
        ("--override-generation-config.max_new_tokens 9", "only a request can set max_new_tokens"),
        ("-sc.method eagle", "the method 'eagle' is not supported"),
        ("-sc.model org/EAGLE-head", "the method 'eagle' is not supported"),
        ("-sc.method mtp -sc.model org/head", "in the model's own checkpoint"),
        ("-sc.num_speculative_tokens 0", "--speculative-num-steps (from -sc) is 0"),
        ("-sc '{method: mtp}' -sc.model x", "not valid JSON"),
        ("-sc [1]", "not a JSON object"),
        ("-sc \udcff --hf-overrides \udcff --lora-modules {\udcff", "3 faults"),
        (
            "--structured-outputs-config.disable_any_whitespace true",
            "disable_any_whitespace is not",
        ),
        ("--max-model-length 9", "see `appliance serve --help`"),
        ("--max-num-queued-tokens 9", "see `appliance serve --help`"),
        ("--max-modle-len 9", "did you mean --max-model-len?"),
    ],
)
def test_a_refusal_gives_the_reason(line, words):
    assert words in refusal(line)


def test_all_refusals_come_in_one_message():
    faults = [
        "--made-up s3cret",
        "--revision",
        "--hf-token s3cret",
        "--ssl-keyfile key.pem",
        "--speculative-config.method medusa",
        "--kv-cache-dtype nvfp4",
        "--max-num-seqs 0",
        "--tool-call-parser made_up",
        "--reasoning-parser made_up",
    ]
    with pytest.raises(StartError) as caught:
        read_launch_line(shlex.split(f"{MODEL} {' '.join(faults)}"))
    _, *lines = str(caught.value).split("\n- ")
    names = [fault.split()[0].partition(".")[0] for fault in faults]
    assert sorted(line.split()[0] for line in lines) == sorted(names)
    assert "s3cret" not in str(caught.value)
    assert "--nnodes needs --dist-init-addr" in refusal("-tp 2 --nnodes 2 --uds a.sock")


def test_a_causal_reranker_is_not_read_as_an_embedding_model(tmp_path):
    save_model(tmp_path, "qwen3")
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(tmp_path)
    line = f"--runner pooling --hf-overrides.{RERANKER_KEY} true --load-format dummy"
    model, _ = read_model(str(tmp_path), read(line)[0])
    assert model.pooling is None
    assert model.causal_reranking is not None
