"""Writes a model in each quantized format, and beside it the weights that the format stands for."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
FORMATS = {
    "fp8 at load": None,
    "fp8 by tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8 by block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]},
    "fp8 by row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": CHANNELS}},
        "ignore": ["lm_head", "re:.*layers\\.1\\.mlp\\.down"],
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": False},
    "gptq reordered": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq v2": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "checkpoint_format": "gptq_v2",
    },
}


def save_quantized(model, folder, config):
    """Quantizes a checkpoint, and returns the folders of the result and of it dequantized."""
    packed, plain = (shutil.copytree(model, folder / name) for name in ("packed", "plain"))
    stored = load_file(model / "model.safetensors")
    dequantized = {}
    for name, weight in list(stored.items()):
        dequantized[name] = weight
        is_ignored = config and "ignore" in config and "1.mlp.down" in name
        if name.endswith(("proj.weight", "proj_with_mqa.weight")) and not is_ignored:
            is_int4 = config and config["quant_method"] in ("awq", "gptq")
            parts, dequantized[name] = (_int4 if is_int4 else _fp8)(
                stored.pop(name).float(), config
            )
            stored |= {name.replace("weight", key): t.contiguous() for key, t in parts.items()}
    save_file(
        {name: t.contiguous() for name, t in dequantized.items()}, plain / "model.safetensors"
    )
    if config:
        save_file(stored, packed / "model.safetensors")
        values = json.loads((model / "config.json").read_text()) | {"quantization_config": config}
        (packed / "config.json").write_text(json.dumps(values))
    return packed, plain


def _fp8(weight, config):
    rows = 1
    columns = weight.shape[1]
    if config and config["quant_method"] == "fp8":
        rows, columns = config.get("weight_block_size", weight.shape)
    peaks = torch.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = peaks / 448
    each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / each).clamp(-448, 448).to(FP8)
    parts = {"weight": codes, "weight_scale": scales}
    if config and "weight_block_size" in config:
        parts = {"weight": codes, "weight_scale_inv": scales}
    elif config and "activation_scheme" in config:
        parts |= {"weight_scale": scales.reshape([]), "input_scale": torch.tensor(0.3)}
    return parts, codes.float() * each


def _int4(weight, config):
    weight = weight.T  # [inputs, outputs]
    size = config["group_size"] if config["group_size"] > 0 else len(weight)
    groups = torch.arange(len(weight)) // size
    if config.get("desc_act"):
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    members = weight[groups.argsort(stable=True)].unflatten(0, (-1, size))
    low = members.amin(1).clamp(max=0)
    high = members.amax(1).clamp(min=0)
    scales = ((high - low).clamp(min=1e-4) / 15).half()
    zeros = (-low / scales).round().clamp(1, 15)
    codes = (weight / scales[groups] + zeros[groups]).round().clamp(0, 15)
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _pack(codes, order), "qzeros": _pack(zeros, order)}
    else:
        zero_point_offset = 0 if "checkpoint_format" in config else 1
        parts = {
            "qweight": _pack(codes.T, range(8)).T,
            "qzeros": _pack(zeros - zero_point_offset, range(8)),
            "g_idx": groups.int(),
        }
    return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T


def _pack(values, order):
    eights = values.numpy().astype(np.uint32).reshape(len(values), -1, 8)
    words = sum(eights[:, :, column] << np.uint32(4 * i) for i, column in enumerate(order))
    return torch.from_numpy(words.view(np.int32))
