"""What only Qwen4 has: tables of n-grams in each stored form, and what they rule out."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from appliance.config.errors import StartError
from appliance.kernels.interface import FP8
from appliance.models.builder import count_weight_bytes
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    engine_config,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import edit_config, edit_tensors
from tests.support.hybrids import NGRAMS, save_hybrid
from tests.support.models import Reference
from tests.support.quantized import FORMATS, save_quantized

END = NGRAMS["eos_token_id"]
REQUESTS = [ask([END, 4, END, END, 5, 6, END, *random_prompt(60, 0)], 8, prompt_from=0)]


def test_the_last_layer_of_a_long_prefill_takes_only_the_last_token(tmp_path):
    reference = save_hybrid(tmp_path, "qwen4 moe")
    requests = [ask(random_prompt(450, 0), 3), ask(random_prompt(40, 1), 3)]
    engine = start_engine(tmp_path, step_tokens=512)
    assert engine.runner.stage._forward_pass.num_kept_rows_of_size(490)
    assert_equal_to_reference(reference, requests, generate(engine, requests))


@pytest.mark.parametrize("declared_by", ["ple_embedding_dtype", "quantization_config"])
def test_a_table_in_fp8_shards_with_one_scale(declared_by, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "is_stacked": False}
    save_hybrid(tmp_path / "model", "qwen4 moe", **sizes)
    if declared_by == "quantization_config":
        kept = ["self_attn", "linear_attn", "shared_expert", "key_proj", "value_proj"]
        kept += ["attn_hyper_connection", "mlp_hyper_connection"]
        config = FORMATS["fp8 by block"] | {"ignored_layers": kept}
        formats = {r"\.experts\.": config, "": None}
        packed, plain = save_quantized(tmp_path / "model", tmp_path, config, formats)
    else:
        plain = tmp_path / "model"
        packed = shutil.copytree(plain, tmp_path / "packed")
        edit_config(packed, ple_embedding_dtype="float8_e4m3fn")
    stored = load_file(plain / "model.safetensors")
    codes = {name: (stored[name] * 64).to(FP8) for name in stored if ".shard_" in name}
    assert len(codes) == 10
    scales = {name.split("shard_")[0] + "weight_scale": torch.tensor([1 / 64]) for name in codes}
    edit_tensors(packed, lambda tensors: tensors.update(codes | scales))
    edit_tensors(plain, lambda tensors: tensors.update({k: codes[k].float() / 64 for k in codes}))
    flags = {"quantization": "w8a16_fp8"} if declared_by == "quantization_config" else {}
    replies = generate(start_engine(packed, flags=flags), REQUESTS)
    assert_equal_to_reference(Reference(plain), REQUESTS, replies)

    edit_config(packed, ple_embedding_dtype=None, quantization_config=None)
    with pytest.raises(StartError, match=r"config\.json"):
        start_engine(packed)


def test_the_tables_take_no_gpu_memory(tmp_path):
    model = save_hybrid(tmp_path, "qwen4 moe").model
    table_bytes = sum(p.nbytes for name, p in model.named_parameters() if "ngram_embedding" in name)
    config = engine_config(tmp_path)
    on_cpu, on_gpu = (count_weight_bytes(config, torch.float32, on_gpu=x) for x in (False, True))
    assert on_cpu - on_gpu == table_bytes > 0


def test_a_checkpoint_that_hashes_otherwise_than_its_config_is_refused(tmp_path):
    save_hybrid(tmp_path, "qwen4 moe")
    edit_config(tmp_path, seed=5)
    with pytest.raises(StartError, match=r"layer_multipliers .* the two belong together"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_compress_ratio": 5}, "indexer_compress_ratio is 5"),
        ({"ple_conv_kernel_size": 7}, "n-gram convolution over 19 tokens"),
        ({"ple_embedding_dtype": "nvfp4"}, "ple_embedding_dtype is 'nvfp4'"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(changes, message, tmp_path):
    save_hybrid(tmp_path, "qwen4 moe")
    edit_config(tmp_path, **changes)
    with pytest.raises(StartError, match=message):
        start_engine(tmp_path)
