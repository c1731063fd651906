"""Quantizes a model with a real library, and saves what `transformers` makes of the result.

python -m tests.support.quantizers RECIPE MODEL FOLDER TOKEN...

It runs in an environment of its own, since llmcompressor needs an older `transformers` than ours.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.quantized_inputs import RecordedInputs, input_rounding


def with_llmcompressor(model, scheme, folder, ids):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    calibration = {}
    if scheme == "W4A16":
        group.weights.group_size = 64  # SmolLM2's width of 576 is no multiple of the usual 128.
    elif scheme == "NVFP4":
        batches = torch.utils.data.DataLoader([{"input_ids": ids[0]}])
        calibration = {"dataset": batches, "pipeline": "basic"}
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, **calibration)
    model.save_pretrained(folder, save_compressed=True)


def with_auto_round(model, tokenizer, packing, folder):
    from auto_round import AutoRound

    overrides = {"model.layers.0.mlp.down_proj": {"bits": 16}, "o_proj": {"group_size": 64}}
    AutoRound(
        model,
        tokenizer,
        group_size=32,
        sym="gptq" in packing,
        iters=0,  # Rounds to the nearest code, which needs no data.
        disable_opt_rtn=True,
        layer_config=overrides,
    ).quantize_and_save(folder, format=packing)


def with_modelopt(model, preset, folder, ids):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, getattr(mtq, preset), lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)


def dequantized(source, folder):
    """Returns the model with ModelOpt's or AWQ's weights, which `transformers` cannot run here."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if f"{name}.weight_scale_2" in tensors:
            codes = NVFP4QTensor(module.weight.shape, torch.float32, tensors[f"{name}.weight"])
            module.weight.data = codes.dequantize(
                scale=tensors[f"{name}.weight_scale"],
                double_scale=tensors[f"{name}.weight_scale_2"],
                block_sizes={-1: 16},
            )
        elif f"{name}.weight_scale" in tensors:
            scales = tensors[f"{name}.weight_scale"].reshape(-1, 1)
            module.weight.data = tensors[f"{name}.weight"].float() * scales
        elif f"{name}.qweight" in tensors:
            scales = tensors[f"{name}.scales"].float()
            packed = tensors[f"{name}.qweight"], tensors[f"{name}.qzeros"]
            group_size = module.in_features // len(scales)
            module.weight.data = dequantize_gemm(*packed, scales, 4, group_size).T
        elif hasattr(module, "weight"):
            module.weight.data = tensors[f"{name}.weight"]
    return model


def undo_float16(model, folder):
    """Puts a model back in float32, which AutoRound's loader has rounded to float16."""
    torch.nn.Module.float(model)
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


def load_weight_only_fp4(folder):
    """Loads NVFP4 with no 4-bit activations, and with no rounding of the weights to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    unpack_fp4_from_uint8.__defaults__ = (torch.float32,)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            module.quantization_scheme.input_activations = None
    return model


def main(recipe, source, folder, *tokens):
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[*map(int, tokens)]])
    if recipe.endswith("_CFG"):
        with_modelopt(model, recipe, folder, ids)
    elif recipe.startswith("auto_round"):
        with_auto_round(model, tokenizer, recipe, folder)
    else:
        with_llmcompressor(model, recipe, folder, ids)
    (config,) = Path(folder).rglob("config.json")  # AutoRound may add a folder.
    tokenizer.save_pretrained(config.parent)
    if recipe.endswith(("_CFG", "awq")):
        reference = dequantized(source, config.parent)
    elif recipe == "NVFP4":
        reference = load_weight_only_fp4(config.parent)
    else:
        reference = AutoModelForCausalLM.from_pretrained(config.parent, dtype=torch.float32)
    if recipe.endswith("gptq"):
        undo_float16(reference, config.parent)
    recorder = RecordedInputs()
    if recipe.startswith("FP8") and recipe.endswith("_CFG"):
        plain = config.parent.with_name("plain")
        reference.save_pretrained(plain)
        recorder = RecordedInputs(input_rounding(config.parent, plain))
    with torch.no_grad(), recorder:
        table = reference(ids).logits[0, :-1].log_softmax(-1)
    logprobs = table.gather(1, ids[0, 1:, None])[:, 0]
    (config.parent / "logprobs.json").write_text(json.dumps(logprobs.tolist()))
    torch.save(recorder.rows, config.parent / "inputs.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
