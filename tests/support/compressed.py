"""Checkpoints that the compressed-tensors library writes, from data-free scales."""

import json
import shutil
import zlib

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import MXFP4A16, NVFP4A16
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.families import edit_config
from tests.support.quantized import INT8, is_linear_weight

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT4_BY_ROW = {"num_bits": 4, "strategy": "channel"}
FP8_BY_ROW = {"type": "float", "strategy": "channel"}
ASYMMETRIC = {"symmetric": False}
_WEIGHTS = {
    "fp8 by tensor": {"type": "float", "strategy": "tensor"},
    "fp8 by row": FP8_BY_ROW,
    "fp8 by group": {"type": "float", "strategy": "group", "group_size": 32},
    "fp8 by block": {"type": "float", "strategy": "block", "block_structure": [48, 32]},
    "w4a16 by group": INT4 | {"actorder": "weight"},
    "w4a16 by group, asymmetric": INT4 | ASYMMETRIC,
    "w4a16 by row": INT4_BY_ROW,
    "w4a16 by row, asymmetric": INT4_BY_ROW | ASYMMETRIC,
    "w8a16 by row": INT8,
    "w8a16 by group, asymmetric": INT4 | ASYMMETRIC | {"num_bits": 8},
    "nvfp4": NVFP4A16["weights"].model_dump(),
    "mxfp4": MXFP4A16["weights"].model_dump(),
}
# Each is the groups of a config.
SCHEMES = {name: [{"targets": ["Linear"], "weights": args}] for name, args in _WEIGHTS.items()}
SCHEMES["several groups"] = [
    {"targets": ["Linear"], "weights": FP8_BY_ROW},
    {"targets": ["re:.*mlp.*(gate|up)_proj$"], "weights": INT4 | ASYMMETRIC},
    {"targets": ["re:.*down_proj$", "model.layers.0.self_attn.o_proj"], "weights": INT4},
]
BY_TOKEN = {"strategy": "token", "dynamic": True}
_FLOAT = {"type": "float"}
_W8A8 = {
    "fp8 static": (_WEIGHTS["fp8 by tensor"], _FLOAT | {"strategy": "tensor"}),
    "fp8 dynamic": (FP8_BY_ROW, _FLOAT | BY_TOKEN),
    "fp8 by block": (
        _WEIGHTS["fp8 by block"],
        _FLOAT | {"strategy": "group", "group_size": 32, "dynamic": True},
    ),
    "int8 static": (INT8, {"strategy": "tensor"}),
}
W8A8_SCHEMES = {
    name: [{"targets": ["Linear"], "weights": weights, "input_activations": activations}]
    for name, (weights, activations) in _W8A8.items()
}
_IGNORED = ["lm_head", r"re:.*\.1\.self_attn\.o_proj"]


def save_compressed(model, folder, groups, has_g_idx=False):
    """Quantizes a checkpoint, and returns the folders of the result and of it decompressed.

    The library no longer writes `g_idx`. So for `has_g_idx` it is given shuffled columns, whose
    codes are then put back in order, as its earlier releases stored them.
    """
    packed, plain = (shutil.copytree(model, folder / name) for name in ("packed", "plain"))
    tensors = load_file(model / "model.safetensors")
    weights = {name: tensors[name] for name in filter(is_linear_weight, tensors)}
    root = _linear_modules(weights | {"lm_head.weight": torch.zeros(1, 1)})
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=groups, ignore=_IGNORED)
    apply_quantization_config(root, config, show_progress=False)
    modules = {name: m for name, m in root.named_modules() if hasattr(m, "quantization_scheme")}
    for name, module in modules.items():
        if has_g_idx:
            module.weight.data = module.weight[:, _shuffle(name, module)]
        _set_scales(module)

    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    compressor.update_config(packed)
    stored = dict(tensors)
    for name, module in modules.items():
        del stored[f"{name}.weight"]
        stored |= module.state_dict(prefix=f"{name}.")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    compressor.decompress_model(root)
    tensors |= {f"{name}.weight": module.weight.data for name, module in modules.items()}
    if has_g_idx:
        _restore_columns(modules, stored, tensors, packed)
    for path, contents in (packed, stored), (plain, tensors):
        contents = {name: tensor.contiguous() for name, tensor in contents.items()}
        save_file(contents, path / "model.safetensors", metadata={"format": "pt"})
    return packed, plain


def unpack_fp4_in_float32(monkeypatch):
    """Keeps the library from rounding the weights to bfloat16 as it decompresses FP4."""
    monkeypatch.setattr(unpack_fp4_from_uint8, "__defaults__", (torch.float32,))


def _linear_modules(weights):
    """Builds modules under the checkpoint's own names, with one for each expert's projection."""
    root = nn.Module()
    for name, weight in weights.items():
        *path, leaf, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        linear = nn.Linear(weight.shape[1], len(weight), bias=False)
        linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
        parent.add_module(leaf, linear)
    return root


def _set_scales(module):
    """Takes each scale from the range of the weights that it covers."""
    args = module.quantization_scheme.weights
    weight = module.weight[None]
    num_rows, num_columns = module.weight.shape
    block = args.block_structure or (
        num_rows if args.strategy == "tensor" else 1,
        args.group_size or num_columns,
    )
    high = torch.max_pool2d(weight, block, ceil_mode=True)[0]
    low = -torch.max_pool2d(-weight, block, ceil_mode=True)[0]
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    scales, zero_points = calculate_qparams(low, high, args, global_scale)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero_points.view_as(module.weight_zero_point))
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(0.03)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(500)


def _shuffle(name, module):
    """Returns an order of the inputs, which the modules of one sublayer share."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.rpartition(".")[0].encode()))
    return torch.randperm(module.in_features, generator=generator)


def _restore_columns(modules, stored, decompressed, folder):
    for name, module in modules.items():
        places = _shuffle(name, module).argsort()
        codes = unpack_from_int32(stored[f"{name}.weight_packed"], 4, module.weight.shape)
        stored[f"{name}.weight_packed"] = pack_to_int32(codes[:, places], 4)
        group_size = module.quantization_scheme.weights.group_size
        stored[f"{name}.weight_g_idx"] = (places // group_size).int()
        decompressed[f"{name}.weight"] = module.weight.data[:, places]
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        group["weights"]["actorder"] = "group"
    edit_config(folder, quantization_config=config)
