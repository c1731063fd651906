"""Writes a model in each quantized format, and beside it the weights that the format stands for."""

import json
import re
import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from appliance.config.weight_files import is_in_tower
from tests.support.families import edit_config

FP8 = torch.float8_e4m3fn
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
FP4 = {"type": "float", "num_bits": 4}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def compressed_config(format_, weights, activations=None):
    """A config of compressed-tensors, with one group for all of the decoder's linear modules."""
    group = {"targets": ["re:.*layers"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": format_, "config_groups": {"0": group}}


INT8_DYNAMIC = compressed_config(
    "int-quantized", INT8, INT8 | {"strategy": "token", "dynamic": True}
)
INT8_STATIC = compressed_config("int-quantized", INT8, INT8 | {"strategy": "tensor"})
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
    "gptq 8 bits": {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True},
    "modelopt nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": compressed_config("mxfp4-pack-quantized", FP4 | {"group_size": 32}),
}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
MODELOPT_FILE = {
    "producer": {"name": "modelopt", "version": "0.23.0"},
    "quantization": {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head", "model.layers.1.self_attn*"],
    },
}
_BY_ROW = {"group_size": -1}
# Each is a config, and what it means: the row of FORMATS that the modules are written in, for the
# first expression that is found in their names. None leaves them unquantized.
MIXED_FORMATS = {
    "gptq dynamic": (
        FORMATS["gptq"]
        | {
            "dynamic": {
                r"+:.*\.mlp\.": {"group_size": 32, "desc_act": False},
                r".*\.1\.": {"group_size": 32, "desc_act": True, "bits": 4},
                r"-:.*\.0\.mlp\.down": {},
            }
        },
        {
            r"0\.mlp\.down": None,
            "mlp": FORMATS["gptq"] | {"group_size": 32},
            r"layers\.1": FORMATS["gptq reordered"],
            "": FORMATS["gptq"],
        },
    ),
    "gptq with only a format": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "format": "gptq_v2"},
        {"": FORMATS["gptq v2"]},
    ),
    "auto-round as gptq": (
        AUTO_ROUND
        | {
            "packing_format": "auto_round:auto_gptq",
            "extra_config": {
                ".*down_proj.*": _BY_ROW,
                ".*layers\\.1\\.mlp.*": {"bits": 16, "data_type": "float"},
                "model.layers.0.mlp.down_proj": {"bits": 16},
            },
        },
        {
            r"0\.mlp\.down": None,
            "down": FORMATS["gptq"],
            r"1\.mlp": None,
            "": FORMATS["gptq"] | {"group_size": 32},
        },
    ),
    "auto-round as gptq v2": (
        AUTO_ROUND | {"packing_format": "auto_round", "block_name_to_quantize": "model.layers.1"},
        {r"layers\.1": FORMATS["gptq v2"], "": None},
    ),
    "auto-round as awq": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "extra_config": {"o_proj": _BY_ROW}},
        {"o_proj": FORMATS["awq"] | _BY_ROW, "": FORMATS["awq"]},
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*.o_proj"]},
        {"o_proj": None, "": FORMATS["fp8 by tensor"]},
    ),
    "modelopt mixed": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16},
                "model.layers.1.self_attn.o_proj": {"quant_algo": "FP8"},
            },
        },
        {r"0\.mlp": FORMATS["modelopt nvfp4"], r"1\..*o_proj": FORMATS["fp8 by tensor"], "": None},
    ),
    "auto-round with 8 bits": (
        AUTO_ROUND | {"extra_config": {"self_attn": {"bits": 8}}},
        {
            "self_attn": FORMATS["gptq 8 bits"] | {"desc_act": False},
            "": FORMATS["gptq"] | {"group_size": 32},
        },
    ),
    "modelopt in its own file": (
        MODELOPT_FILE,
        {r"1\.self_attn": None, "": FORMATS["fp8 by tensor"]},
    ),
}


def save_quantized(model, folder, config, formats=None):
    """Quantizes a checkpoint, and returns the folders of the result and of it dequantized.

    `formats` are as in MIXED_FORMATS. Without them, all modules are in the format of `config`.
    """
    packed, plain = (shutil.copytree(model, folder / name) for name in ("packed", "plain"))
    if not formats:
        formats = {r"1\.mlp\.down": None} if config and "ignore" in config else {}
        formats[""] = config or FORMATS["fp8 by row"]
    stored = load_file(model / "model.safetensors")
    dequantized = dict(stored)
    for name in filter(is_linear_weight, dequantized):
        format_ = next(formats[pattern] for pattern in formats if re.search(pattern, name))
        if format_:
            quantize = _quantizer(format_)
            parts, dequantized[name] = quantize(stored.pop(name).float(), format_)
            if format_.get("activation_scheme") == "static" or format_ == INT8_STATIC:
                parts["input_scale"] = _input_range(name) / (448 if quantize is _fp8 else 127)
            stored |= {name.replace("weight", key): t.contiguous() for key, t in parts.items()}
    save_file(
        {name: t.contiguous() for name, t in dequantized.items()}, plain / "model.safetensors"
    )
    if config:
        save_file(stored, packed / "model.safetensors")
        if "quantization" in config:
            (packed / "hf_quant_config.json").write_text(json.dumps(config))
        else:
            edit_config(packed, quantization_config=config)
    return packed, plain


def is_linear_weight(name):
    return not is_in_tower(name) and bool(
        re.search(r"(proj|proj_with_mqa|in_proj_\w+|\.w[123])\.weight$", name)
    )


def weight_only_flags(name):
    """The flags that run a row of FORMATS or MIXED_FORMATS with no 8-bit activations."""
    method = name.split()[0]
    has_fp8 = method in ("fp8", "modelopt") and "nvfp4" not in name
    return {"quantization": "w8a16_fp8" if has_fp8 else method}


def _quantizer(config):
    if config["quant_method"] in ("awq", "gptq"):
        return _unsigned_int
    by_format = {"NVFP4": _nvfp4, "mxfp4-pack-quantized": _mxfp4, "int-quantized": _int8}
    return by_format.get(config.get("format") or config.get("quant_algo"), _fp8)


def _input_range(name):
    """Differs from module to module, and is small enough that some activations are clipped."""
    return torch.tensor(3 + zlib.crc32(name.encode()) % 97 / 20)


def _fp8(weight, config):
    rows = 1
    columns = weight.shape[1]
    if config["quant_method"] == "fp8":
        rows, columns = config.get("weight_block_size", weight.shape)
    peaks = torch.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = peaks / 448
    each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / each).clamp(-448, 448).to(FP8)
    parts = {"weight": codes, "weight_scale": scales}
    if "weight_block_size" in config:
        parts = {"weight": codes, "weight_scale_inv": scales}
    elif "activation_scheme" in config:
        parts["weight_scale"] = scales.reshape([])
    return parts, codes.float() * each


def _int8(weight, config):
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def _nvfp4(weight, config):
    global_scale = weight.abs().max() / (448 * 6)
    peaks = weight.unflatten(1, (-1, 16)).abs().amax(2)
    scales = (peaks / 6 / global_scale).clamp(max=448).to(FP8)
    codes, values = _e2m1(weight, scales.float() * global_scale)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}
    return parts | {"input_scale": torch.tensor(0.01)}, values


def _mxfp4(weight, config):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil()
    codes, values = _e2m1(weight, exponents.exp2())
    return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, values


def _e2m1(weight, scales):
    """Returns the nearest codes, two in a byte, and the values that they stand for."""
    each = scales.repeat_interleave(weight.shape[1] // scales.shape[1], dim=1)
    nearest = torch.bucketize(weight.abs() / each, (_E2M1[1:] + _E2M1[:-1]) / 2)
    codes = (nearest + 8 * (weight < 0)).byte()
    return codes[:, ::2] + 16 * codes[:, 1::2], _E2M1[nearest] * each * weight.sign()


def _unsigned_int(weight, config):
    top = 2 ** config["bits"] - 1
    in_order = range(32 // config["bits"])
    weight = weight.T  # [inputs, outputs]
    size = config["group_size"] if config["group_size"] > 0 else len(weight)
    groups = torch.arange(len(weight)) // size
    if config.get("desc_act"):
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    members = weight[groups.argsort(stable=True)].unflatten(0, (-1, size))
    low = members.amin(1).clamp(max=0)
    high = members.amax(1).clamp(min=0)
    scales = ((high - low).clamp(min=1e-4) / top).half()
    zeros = (-low / scales).round().clamp(1, top)
    codes = (weight / scales[groups] + zeros[groups]).round().clamp(0, top)
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _pack(codes, order), "qzeros": _pack(zeros, order)}
    else:
        zero_point_offset = 0 if "checkpoint_format" in config else 1
        parts = {
            "qweight": _pack(codes.T, in_order).T,
            "qzeros": _pack(zeros - zero_point_offset, in_order),
            "g_idx": groups.int(),
        }
    return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T


def _pack(values, order):
    bits = 32 // len(order)
    runs = values.numpy().astype(np.uint32).reshape(len(values), -1, len(order))
    words = sum(runs[:, :, column] << np.uint32(bits * i) for i, column in enumerate(order))
    return torch.from_numpy(words.view(np.int32))
