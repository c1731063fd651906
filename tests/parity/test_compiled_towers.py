"""Compiled vision towers, against the same towers in `transformers`' own code."""

import random
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as hf

from appliance.config.media import MediaSpec
from appliance.layers.parameters import Parameters
from appliance.models.towers import compiled_blocks, compiled_function
from appliance.models.towers.tower import Tower
from appliance.protocol.request import MediaItem, Request, Sampling
from appliance.runner.encoder_cache import EncoderCache
from appliance.runner.sleep import ReleasableMemory

pytestmark = pytest.mark.long

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 3e-2 if ON_GPU else 1e-4  # Of the difference's norm, relative to that of the output.

SIZES = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
VIT = SIZES | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32}
QWEN = SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
GEMMA4 = VIT | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2}
IMAGES = [(1, 3, 48, 80), (1, 3, 136, 104)]
WITH_VIDEO = [*IMAGES, (4, 3, 40, 24)]
TILES = [(1, 3, 32, 32), (5, 3, 32, 32)]
# By model type: the tower's kind, its config, and the shapes of its inputs.
TOWERS = {
    "qwen3_vl": ("qwen3_vl", QWEN | {"deepstack_visual_indexes": [1]}, WITH_VIDEO),
    "qwen2_5_vl": ("qwen_vl", QWEN | {"window_size": 32, "fullatt_block_indexes": [1]}, WITH_VIDEO),
    "mistral3": ("pixtral", VIT | {"head_dim": 32, "image_size": 256}, IMAGES),
    "gemma4": ("gemma4", GEMMA4 | {"use_clipped_linears": True}, IMAGES),
    "llava": ("llava", VIT, TILES),
    "gemma3": ("gemma3", VIT | {"image_size": 64}, [(1, 3, 64, 64)]),
    "idefics3": ("smolvlm", VIT, TILES),
    "smolvlm": ("smolvlm", VIT, TILES),
    "qwen3_vl_moe": ("qwen3_vl", QWEN | {"deepstack_visual_indexes": [1]}, WITH_VIDEO),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"], ("qwen3_vl", QWEN, IMAGES)),
}


@pytest.fixture(autouse=True)
def recompiling_fails(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiled_function, "_SERVING_STANCE", "fail_on_recompile")


def new_tower(kind, config):
    media = MediaSpec(kind, {}, mean=(128.0,), std=(64.0,))
    info = SimpleNamespace(media=media, config=config.to_dict())
    return Tower(info, Parameters(DTYPE, DEVICE))


def vision_tower(model_type):
    kind, vision, _ = TOWERS[model_type]
    config = hf.AutoConfig.for_model(model_type, vision_config=dict(vision))
    return randomize(new_tower(kind, config), seed=0)


def randomize(tower, seed):
    torch.manual_seed(seed)
    for name, tensor in tower.tensors.items():
        if tensor.ndim == 0:  # Gemma 4 clips its activations.
            tensor.fill_(-2 if name.endswith("min") else 2)
        else:
            tensor.normal_(1 if "norm" in name and name.endswith("weight") else 0, 0.1)
    return tower


def new_cache(tower):
    return EncoderCache(tower, DEVICE, token_flops=1)


def encode(cache, shape, slice_flops=10**12):
    """Returns a random image's embeddings, and the number of slices that they took."""
    pixels = random.Random(0).randbytes(torch.Size(shape).numel())
    item = MediaItem(digest=b"", data=pixels, dtype="uint8", shape=shape)
    cache.clear()
    encoding = cache.fetch(Request(id=0, prompt=[0], sampling=Sampling(max_tokens=1)), item, 0)
    num_slices = 0
    while not encoding.done():
        cache.advance(slice_flops)
        num_slices += 1
    return encoding.output.float(), num_slices


def assert_same(compiled, eager, shape, slice_flops=10**12):
    output, expected = (encode(cache, shape, slice_flops)[0] for cache in (compiled, eager))
    assert (output - expected).norm() / expected.norm() < TOLERANCE


@pytest.mark.parametrize("model_type", TOWERS)
def test_one_compilation_serves_all_sizes_and_weights(model_type, monkeypatch):
    towers = vision_tower(model_type), vision_tower(model_type)
    compiled, eager = map(new_cache, towers)
    shapes = TOWERS[model_type][2]
    children = psutil.Process().children()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert compiled.compile()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2
    assert psutil.Process().children() == children
    for shape in shapes:
        assert_same(compiled, eager, shape)

    memory = ReleasableMemory(towers[0].tensors.values(), [])
    memory.release("weights")
    memory.resume("weights")
    assert_same(compiled, eager, shapes[0])

    for tower in towers:
        randomize(tower, seed=1)
    monkeypatch.setattr(compiled_blocks, "_MAX_TOKENS", 48)
    assert_same(compiled, eager, shapes[-1], slice_flops=10**6)


def test_compiled_work_counts_against_a_slice(monkeypatch):
    cache = new_cache(vision_tower("qwen3_vl"))
    cache.compile()
    monkeypatch.setattr(compiled_blocks, "_MAX_TOKENS", 16)
    monkeypatch.setattr("appliance.runner.sliced_call._GPU_BYTE_COST", 0)
    chunk_flops = 2 * 16 * (64 * 64 + 2 * 64 * 96)  # The second half's GEMMs.
    _, num_slices = encode(cache, (1, 3, 64, 64), slice_flops=chunk_flops)
    assert num_slices >= 3 * 256 // 16  # Blocks and chunks.


def test_an_input_that_does_not_fit_runs_eagerly(monkeypatch):
    monkeypatch.undo()
    compiled, eager = (new_cache(vision_tower("qwen3_vl")) for _ in range(2))
    compiled.compile()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    monkeypatch.setattr(compiled_blocks, "_MAX_TOKENS", 239)  # That leaves a chunk of one token.
    assert_same(compiled, eager, IMAGES[0])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_an_audio_tower_has_nothing_to_compile():
    config = hf.Qwen2AudioConfig(audio_config={"encoder_layers": 1})
    assert not new_cache(new_tower("qwen_audio", config)).compile()
