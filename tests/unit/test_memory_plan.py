"""The device, the dtype and the sizes that the engine chooses, for GPUs that this host lacks."""

import pytest
import torch
from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.layout import active_share
from appliance.distributed.communicator import Communicator
from appliance.engine import device as devices
from appliance.engine.kernel_choice import choose_kernels
from appliance.engine.memory_plan import plan_memory
from appliance.engine.step_size import StepMemory, StepSize
from appliance.kernels import reference
from appliance.kernels.device_profile import H100
from appliance.runner import memory
from appliance.runner.graph_sizes import prefill_graph_sizes
from tests.support.cards import SHAPES, SMALL_CARDS
from tests.support.engine import engine_config

CUDA = torch.device("cuda", 0)
CONTEXT_BYTES = memory.GIB // 2


@pytest.fixture
def size_for(monkeypatch):
    def size(usable_bytes, shape, overrides=(), capability=(8, 9), **options):
        free_and_total = usable_bytes - CONTEXT_BYTES, usable_bytes
        monkeypatch.setattr(memory, "free_and_total", lambda device: free_and_total)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
        flags = {"skip_tokenizer_init": True, "json_model_override_args": dict(overrides)}
        config = engine_config(SHAPES / shape, flags=flags, max_total_tokens=None, **options)
        return plan_memory(config, Communicator(CUDA))

    return size


@pytest.mark.parametrize("card", SMALL_CARDS.values(), ids=SMALL_CARDS)
def test_a_small_card_keeps_room_for_its_kv_pool(size_for, card):
    sizes = size_for(card.usable_bytes, card.shape, card.overrides)
    assert sizes.runner.max_length >= card.min_pool_tokens


@pytest.mark.parametrize("shape", [p.name for p in SHAPES.iterdir() if "qwen3.5" not in p.name])
def test_a_large_card_keeps_the_largest_step(size_for, shape):
    sizes = size_for(79 * memory.GIB, shape)
    assert (sizes.step.tokens, sizes.step.slots) == (8192, 512)


@pytest.mark.parametrize(
    ("shape", "largest"),
    [("llama-3.1-8b", 2048), ("qwen3-30b-a3b-fp8", 4096), ("qwen3-0.6b", 8192)],
)
def test_prefills_get_graphs_by_the_weights_that_a_token_takes(size_for, shape, largest):
    sizes = size_for(79 * memory.GIB, shape)
    spec = engine_config(SHAPES / shape, flags={"skip_tokenizer_init": True}).model.spec
    active_bytes = sizes.weight_bytes * active_share(spec)
    assert prefill_graph_sizes(8192, active_bytes, H100.launch_bound_flops)[-1] == largest


@pytest.mark.parametrize(("shape", "ratio"), [("qwen3.5-9b", 0.9), ("qwen3.5-35b-a3b-fp8", 1.56)])
def test_a_hybrids_slots_and_snapshots_come_from_memory(size_for, shape, ratio):
    sizes = size_for(79 * memory.GIB, shape)
    assert 64 <= sizes.step.slots < 512
    assert sizes.max_snapshots >= 3 * sizes.step.slots
    assert sizes.state_bytes / sizes.kv_bytes == pytest.approx(ratio, abs=0.01)
    assert f"recurrent states of {sizes.step.slots} sequences and" in str(sizes)


def test_sizes_that_flags_give_are_kept_on_a_small_card(size_for):
    sizes = size_for(22 * memory.GIB, "llama-3.1-8b", slots=300, step_tokens=5000)
    assert (sizes.step.tokens, sizes.step.slots) == (5000, 300)


@pytest.mark.parametrize(
    ("shape", "quantization", "tokens", "gemm_bytes"),
    [
        ("llama-3.1-8b-awq", None, 8192, 2 * 14336 * 4096 * 2),  # Gate and up, in bfloat16.
        ("llama-3.1-8b-awq", None, 256, 0),
        ("llama-3.1-8b", "fp8", 8192, (8192 + 64) * 14336),  # The inputs of down.
        ("qwen3-30b-a3b-fp8", None, 8192, (8192 + 64) * 8 * 2048),  # Those of a token's 8 experts.
        ("gpt-oss-20b", None, 8192, 0),  # Experts are never dequantized whole.
    ],
)
def test_a_step_has_memory_for_its_quantized_gemms(shape, quantization, tokens, gemm_bytes):
    flags = {"skip_tokenizer_init": True, "load_format": "dummy", "quantization": quantization}
    quantized = engine_config(SHAPES / shape, flags=flags).model.spec

    def step_bytes(spec):
        step_memory = StepMemory(specs=[spec], dtype=torch.bfloat16, device=CUDA, max_length=4096)
        return step_memory.bytes_for(StepSize(tokens=tokens, slots=64, draft_rows=0))

    plain = replace(quantized, quantization=None)
    assert step_bytes(quantized) - step_bytes(plain) == 2 * gemm_bytes


def test_a_model_that_does_not_fit_is_refused_with_its_size(size_for):
    with pytest.raises(StartError, match=r"too little memory: the weights need 15\.0 GiB"):
        size_for(12 * memory.GIB, "llama-3.1-8b")


def test_an_fp8_kv_cache_is_refused_before_ada(size_for):
    with pytest.raises(StartError, match=r"FP8 needs .* 8\.9"):
        size_for(39 * memory.GIB, "qwen3-0.6b", capability=(8, 0), kv_dtype="fp8_e4m3")


def test_a_t4_is_refused_bfloat16_and_runs_float16_on_the_reference_kernels(size_for, tiny):
    t4 = {"usable_bytes": int(14.5 * memory.GIB), "shape": "qwen3-0.6b", "capability": (7, 5)}
    for dtype in "auto", "bfloat16":
        with pytest.raises(StartError, match=r"Tesla T4 .* no bfloat16.* --dtype float16"):
            size_for(**t4, dtype=dtype)
    assert size_for(**t4, dtype="float16").dtype == torch.float16
    assert choose_kernels(engine_config(tiny), torch.float16, CUDA) is reference


@pytest.mark.parametrize(
    ("device", "has_driver", "visible", "is_refused"),
    [
        ("cuda", False, None, True),
        ("auto", True, None, True),
        ("auto", True, "", False),
        ("auto", False, None, False),
        ("cpu", True, None, False),
    ],
)
def test_a_gpu_that_cuda_cannot_use_is_never_passed_over_for_the_cpu(
    tiny, tmp_path, monkeypatch, device, has_driver, visible, is_refused
):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old. Please update it")

    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "DRIVER_FILE", tmp_path if has_driver else tmp_path / "none")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    config = engine_config(tiny, device=device)
    if is_refused:
        with pytest.raises(StartError, match=r"CUDA cannot start \(The NVIDIA .* too old\)"):
            devices.choose_device(config)
    else:
        assert devices.choose_device(config).type == "cpu"
