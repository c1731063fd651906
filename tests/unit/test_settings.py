"""Settings from flags, variables and files: their precedence, spellings and errors."""

import pytest

from appliance.config.errors import StartError
from appliance.config.flag_names import ALIASES, OTHER_FLAGS
from appliance.config.settings import Settings
from appliance.config.sglang_flags import SGLANG_ALIASES, SGLANG_FLAGS
from appliance.config.sources import read_settings
from appliance.config.vllm_flags import VLLM_ALIASES, VLLM_FLAGS


def read(line="", **environment):
    return read_settings(line.split(), {f"APPLIANCE_{k}": v for k, v in environment.items()})[0]


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("port: 1\nhost: file\nrevision: file\n")
    settings = read(f"--config {file} --port=3", PORT="2", HOST="env", REVISION="")
    assert (settings.port, settings.host, settings.revision) == (3, "env", "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    lines = [
        "# größe",
        'Model-Path: "org/name"',
        "no_auth: Yes",
        "disable-radix-cache: 'TRUE'",
        "weight_version: 1.10",
        "allowed-origin: [https://a, https://b]",
        "json-model-override-args: {rope_theta: 5}",
        "enable_lora: no",
        "revision:",
        "served_model_name: 2026-13-01",
    ]
    file = tmp_path / "a.yaml"
    file.write_bytes("\r\n".join(lines).encode(encoding))
    settings = read(CONFIG=str(file))
    assert (settings.model_path, settings.weight_version, settings.revision) == (
        "org/name",
        "1.10",
        None,
    )
    assert (settings.no_auth, settings.disable_radix_cache) == (True, True)
    assert settings.allowed_origin == ["https://a", "https://b"]
    assert settings.json_model_override_args == {"rope_theta": 5}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"port: 1\nmodl-path: x", r"line 2\) is not a setting: did you mean --model-path"),
        (b"\nport: many", r"port \(.* line 2\) is 'many'"),
        (b"host: a\n\tport: 1", "line 2 is not valid YAML"),
        (b"host:\xc2\xa0a\nport: 1", "no-break space"),
        (b"port=1", "line 1: write each setting as"),
        (b"\n# gr\xf6\xdfe", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, text, words):
    file = tmp_path / "a.yaml"
    file.write_bytes(text)
    with pytest.raises(StartError, match=words):
        read(f"--config {file}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--prot 1", "did you mean --port"),
        ("--port", "needs a value"),
        ("--port 70000", "--port is '70000'"),
        ("--mem-fraction-static nan", "finite"),
        ("--chunked-prefill-size 0", "at least 1, or -1"),
        ("--cpu-offload-gb 2", "--cpu-offload-gb cannot be honoured"),
        ("--cpu-offload-gb 4", "cannot be honoured"),
        ("--json-model-override-args {", "--json-model-override-args is"),
    ],
)
def test_a_bad_flag_is_named(line, words):
    with pytest.raises(StartError, match=words):
        read(line)


def test_lists_spellings_and_kubernetes_variables():
    settings = read(
        "org/name --allowed-origin a --allowed-origin b,c --dtype half --chunked-prefill-size -1",
        PORT="tcp://10.0.0.1:80",
        HOST='"::"',
    )
    assert (settings.model_path, settings.allowed_origin) == ("org/name", ["a", "b", "c"])
    assert (settings.dtype, settings.step_tokens, settings.port, settings.host) == (
        "float16",
        16384,
        30000,
        "::",
    )


def test_a_secret_comes_from_a_file_and_is_never_shown(tmp_path):
    file = tmp_path / "key"
    file.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    settings = read(API_KEY_FILE=str(file))
    assert settings.api_key.get_secret_value() == "s3cret"
    assert "s3cret" not in f"{settings!r}{settings.public()}"
    with pytest.raises(StartError) as caught:
        read(API_KEY="s3cret key")
    assert "s3cret" not in str(caught.value)


def test_each_name_has_one_meaning():
    names = [*Settings.model_fields, *SGLANG_ALIASES, *VLLM_ALIASES, *OTHER_FLAGS]
    assert len(names) == len(set(names))
    assert not SGLANG_FLAGS.keys() & VLLM_FLAGS.keys()
    assert set(ALIASES.values()) <= Settings.model_fields.keys()


def test_a_variables_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        "APPLIANCE_NO_AUTH=Yes",
        'export APPLIANCE_HOST="::" # all',
        "appliance-port = '7'",
        "OTHER",
        "",
    ]
    (tmp_path / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings = read(PORT="8")
    assert (settings.no_auth, settings.host, settings.port, read().port) == (True, "::", 8, 7)
    (tmp_path / ".env").write_text("A=1\n\nAPPLIANCE_PROT=1\n")
    assert read_settings([], {})[1] == [
        "APPLIANCE_PROT (.env line 3) is not a setting: did you mean --port?"
    ]
    for bad in "APPLIANCE_PORT: 1", "APPLIANCE_PORT=many", 'APPLIANCE_HOST="open':
        (tmp_path / "b.env").write_text(f"A=1\n\n{bad}\n")
        with pytest.raises(StartError, match=r"b\.env line 3"):
            read("--env-file b.env")


SGLANG_LINE = """
model tokenizer-path served-model-name revision trust-remote-code load-format download-dir
json-model-override-args context-length dtype quantization kv-cache-dtype is-embedding device host
port api-key admin-api-key config skip-server-warmup watchdog-timeout random-seed chat-template
completion-template tool-call-parser reasoning-parser skip-tokenizer-init tokenizer-worker-num
stream-interval allow-auto-truncate preferred-sampling-params sampling-defaults grammar-backend
enable-deterministic-inference mem-fraction-static max-total-tokens page-size disable-radix-cache
cpu-offload-gb enable-memory-saver max-running-requests max-queued-requests chunked-prefill-size
max-prefill-tokens schedule-policy schedule-conservativeness enable-priority-scheduling tp tp-size
tensor-parallel-size dp dp-size pp-size ep-size load-balance-method nnodes node-rank dist-init-addr
base-gpu-id enable-dp-attention attn-dp-size attention-backend disable-cuda-graph
disable-decode-cuda-graph disable-prefill-cuda-graph cuda-graph-max-bs enable-torch-compile
disable-overlap-schedule enable-lora lora-paths max-lora-rank max-loras-per-batch max-device-loras
max-loaded-loras max-host-loras speculative-algorithm speculative-draft-model-path
speculative-num-steps speculative-eagle-topk speculative-num-draft-tokens enable-hierarchical-cache
hicache-ratio hicache-size hicache-write-policy hicache-storage-backend disaggregation-mode
disaggregation-bootstrap-port disaggregation-transfer-backend
disaggregation-decode-enable-offload-kvcache enable-eplb eplb-rebalance-num-iterations
eplb-min-rebalancing-utilization-threshold expert-distribution-recorder-mode log-level
log-level-http log-requests decode-log-interval enable-metrics enable-cache-report weight-version
kv-events-config enable-trace otlp-traces-endpoint oltp-traces-endpoint file-storage-path
file-storage-pth enable-mla disable-flashinfer enable-p2p-check attention-reduce-in-fp32
show-time-cost disable-disk-cache efficient-weight-load additional-ports
enable-return-hidden-states enable-return-routed-experts enable-custom-logit-processor
"""


def test_each_of_sglangs_flags_is_a_setting_or_noted_or_refused_with_a_reason():
    for name in SGLANG_LINE.split():
        try:
            settings, notes = read_settings([f"--{name}=16"], {})
        except StartError as error:
            assert "is not a setting" not in str(error)
        else:
            assert settings.model_fields_set or "has no effect: " in notes[0], name
