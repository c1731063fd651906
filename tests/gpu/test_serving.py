"""A whole server on the GPU, with random weights in the benchmarks' shapes."""

import re

import pytest

from tests.support.server import ROOT, Server, command, wait_for


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "llama-3.1-8b"])
def test_the_benchmark_shapes_serve_their_heaviest_step(shape, tmp_path):
    """With the pool sized by default, a full batch that asks for everything must still fit."""
    flags = ["--load-format", "dummy", "--skip-tokenizer-init"]
    params = {"max_new_tokens": 20, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
    with Server(ROOT / "ops/benchmarks/shapes" / shape, tmp_path, *flags, device="cuda") as server:
        replies = server.post(
            "/generate",
            input_ids=[[i + 1] * (9000 if i == 500 else 40) for i in range(520)],
            sampling_params=params,
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=5,
        )
    assert [len(reply["output_ids"]) for reply in replies] == [20] * 520


def test_profiles_metrics_and_the_doctor_see_the_gpu(tmp_path):
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-total-tokens", 4096]
    shape = ROOT / "ops/benchmarks/shapes/qwen3-0.6b"
    with Server(shape, tmp_path, *flags, device="cuda") as server:
        path = "/profiles/" + server.create("/profiles", num_steps=40, by_stage=True)["id"]
        assert server.generate(server.new_key(), 300, 100).status_code == 200
        wait_for(lambda: server.get(path)["status"] != "running")
        stages = server.get(path)["summary"]["stages"]
        metrics = server.http.get("/metrics").text
    print(stages["decode"] | {"top_kernels": stages["decode"]["top_kernels"][:3]})
    assert (stages["prompt"]["steps"], stages["decode"]["steps"]) == (1, 40)
    kernel_names = [kernel["name"] for kernel in stages["decode"]["top_kernels"]]
    assert "paged_attention_kernel" in kernel_names
    for name in "memory_used_bytes", "memory_total_bytes", "power_watts", "temperature_celsius":
        assert float(re.search(rf"^appliance_gpu_{name} (\S+)", metrics, re.M)[1]) > 0
    assert re.search(r'mode="decode_cuda_graph".* 99.0', metrics)
    doctor = command("doctor", "--model", shape, "--data-dir", tmp_path, *flags)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def test_drafts_are_used_at_the_costs_measured_at_startup(tmp_path):
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-total-tokens", 4096]
    flags += ["--speculative-algorithm", "NGRAM"]
    params = {"max_new_tokens": 100, "temperature": 0, "logit_bias": {"7": 100}}
    shape = ROOT / "ops/benchmarks/shapes/qwen3-0.6b"
    with Server(shape, tmp_path, *flags, device="cuda") as server:
        reply = server.post("/generate", input_ids=[7] * 20, sampling_params=params)
    assert reply["output_ids"] == [7] * 100
    assert reply["meta_info"]["spec_accept_length"] > 2
