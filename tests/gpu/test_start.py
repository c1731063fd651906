"""What the start does for a quantized MoE: it compiles all kernels, and measures the pace."""

import pytest
import triton

from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.gpu import SHAPE
from tests.support.models import save_model

OPTIONS = {
    "device": "cuda",
    "slots": 160,
    "max_total_tokens": 65536,
    "flags": {"quantization": "fp8"},
}
NO_GRAPHS = {"decode_graphs": False, "prompt_graphs": False}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    sizes["moe_intermediate_size"] = 384  # Of no other test, so its kernels are yet to compile.
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **SHAPE | sizes)


def test_no_size_of_step_compiles_a_kernel_even_without_graphs(moe, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **facts: compiled.append(facts["repr"])
    )
    engine = start_engine(moe, warm_up=True, **OPTIONS | NO_GRAPHS)
    assert compiled
    compiled.clear()
    for length in 1, 2, 3, 7, 12, 24, 31, 48, 50, 100, 200, 300, 400, 700, 1500, 3000:
        generate(engine, [ask(random_prompt(length, length), 2)])
    generate(engine, [ask(random_prompt(3001, seed), 2) for seed in range(5)])
    generate(engine, [ask(random_prompt(20, seed), 160) for seed in range(150)], steps_between=1)
    assert not compiled, "\n".join(compiled)


def test_a_small_model_gets_large_paced_steps(moe):
    engine = start_engine(moe, pace=None, **OPTIONS)
    info = engine.info
    print(f"{info.paced_step_size} tokens in {1e3 * info.paced_step_seconds:.2f} ms")
    assert info.paced_step_size in (1024, 2048, 4096, 8192)
    assert 1e-4 < info.paced_step_seconds < 0.038
    assert engine.scheduler.load().kv_tokens_cached == 0
    (reply,) = generate(engine, [ask(random_prompt(50, 0), 5)])
    assert len(reply.tokens) == 5
