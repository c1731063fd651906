"""Reads the configs of compressed-tensors, which llmcompressor writes."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Generic, TypeVar

from msgspec.structs import replace

from appliance.config.model import EMBEDDING, HEAD
from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.rules import (
    Config,
    Rules,
    check_keys,
    read_group_size,
    read_kv_scheme,
    refuse,
)

Value = TypeVar("Value")
_KEYS = frozenset(
    {
        "config_groups",
        "format",
        "ignore",
        "kv_cache_scheme",
        "quant_method",
        # These change no number.
        "dequantize",
        "global_compression_ratio",
        "run_compressed",
        "use_optimized_inference",
        "version",
    }
)
_ACTIVATIONS_BY_WEIGHTS = MappingProxyType(
    {
        "FP8": ("FP8", "16-bit"),
        "INT8": ("INT8", "16-bit"),
        "INT4": ("16-bit",),
        "FP4": ("FP4", "16-bit"),  # Both run weight-only.
    }
)
_GROUP_KEYS = frozenset({"targets", "weights", "input_activations"})
_NUMBER_KEYS = frozenset(
    {"type", "num_bits", "group_size", "observer", "observer_kwargs", "zp_dtype"}
)
_MXFP4 = WeightFormat(method="mxfp4", group_size=32)
_NVFP4 = WeightFormat(method="nvfp4", group_size=16, inverts_global_scale=True)
_SCALE_DTYPES = ("torch.float16", "torch.bfloat16", "torch.float32")
_ORDERS_IN_G_IDX = ("group", "dynamic", True)
_ORDERS_IN_CODES = ("weight", "static", False)  # Only the calibration went in another order.


class _Targets(Generic[Value]):
    """Values by target: a module's full name, "re:" and an expression, or a class's name.

    A name comes before any expression, and a class last. Expressions go in alphabetical order, as
    in the library.
    """

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values
        self._patterns = [
            (re.compile(target.removeprefix("re:")), values[target])
            for target in sorted(values)
            if target.startswith("re:")
        ]

    def find(self, name: str, class_name: str) -> Value | None:
        if name in self._values:
            return self._values[name]
        for pattern, value in self._patterns:
            if pattern.match(name):
                return value
        return self._values.get(class_name)


def read_compressed_tensors(config: Config) -> Rules:
    # A "dense" sparsity config only reports that some weights are zero.
    if (config.get("sparsity_config") or {}).get("format") == "dense":
        config = config | {"sparsity_config": None}
    # Early releases said "frozen" of compressed weights too.
    check_keys(config, _KEYS, quantization_status=("compressed", "frozen"))
    groups = config["config_groups"]
    if config.get("kv_cache_scheme"):
        groups = {name: group for name, group in groups.items() if not _is_for_attention(group)}
    formats: dict[str, WeightFormat] = {}
    for name, group in groups.items():
        if not isinstance(group, dict):
            refuse(f"the preset {name!r:.80} in place of a group")
        formats |= dict.fromkeys(group["targets"], _read_group(group, config.get("format")))
    targets = _Targets(formats)
    ignored = _Targets(dict.fromkeys(config.get("ignore") or (), "ignored"))

    def format_of(name: str, class_name: str = "Linear") -> WeightFormat | None:
        return None if ignored.find(name, class_name) else targets.find(name, class_name)

    if format_of(EMBEDDING, "Embedding"):
        refuse(f"a quantized {EMBEDDING}")
    # A multimodal config may ignore the head under either name.
    head_names = [HEAD] if HEAD in formats else [HEAD, f"language_model.{HEAD}"]
    return Rules(
        format_of,
        quantizes_head=all(map(format_of, head_names)),
        has_kv_scales=read_kv_scheme(config.get("kv_cache_scheme")),
    )


def _is_for_attention(group: Config | list[str]) -> bool:
    """Whether a group only repeats the `kv_cache_scheme`, for queries too. Ours stay in 16 bits."""
    if not isinstance(group, dict) or group.get("weights") or group.get("output_activations"):
        return False
    targets_attention = all(
        re.search(r"(Attention|attn)\$?$", target) for target in group["targets"]
    )
    return targets_attention and _number_format(group.get("input_activations")) == "FP8"


def _read_group(group: Config, default_packing: str | None) -> WeightFormat:
    group = group | {"format": group.get("format") or default_packing}
    weights = _number_format(group.get("weights"))
    activations = _number_format(group.get("input_activations"))
    if activations not in _ACTIVATIONS_BY_WEIGHTS.get(weights, ()):
        refuse(
            f"{weights} weights with {activations} activations ({group['format']!s:.80})",
            "the scheme is FP8, W8A8, W8A16, W4A16, NVFP4 or MXFP4",
        )
    if weights == "FP4":
        return _read_fp4(group)
    if weights == "FP8":
        check_keys(group, _GROUP_KEYS, format=("float-quantized", "naive-quantized"))
        return _with_activations(_read_fp8(group["weights"]), group.get("input_activations"))
    if activations == "INT8":
        check_keys(group, _GROUP_KEYS, format=("int-quantized", "naive-quantized"))
        return _with_activations(_read_int8(group["weights"]), group["input_activations"])
    check_keys(group, _GROUP_KEYS, format=("pack-quantized",))
    return _read_packed_int(group["weights"])


def _number_format(arguments: Config | None) -> str:
    """Names the numbers of weights or activations, as in "FP8" or "INT4"."""
    if not arguments:
        return "16-bit"
    kind = arguments.get("type", "int").upper().replace("FLOAT", "FP")
    return f"{kind}{arguments.get('num_bits', 8)}"


def _read_fp8(weights: Config) -> WeightFormat:
    check_keys(
        weights,
        _NUMBER_KEYS | {"block_structure"},
        strategy=("tensor", "channel", "group", "block"),
        symmetric=(True,),
        actorder=_ORDERS_IN_CODES,
        scale_dtype=_SCALE_DTYPES,
    )
    block = weights.get("block_structure") or (1, weights.get("group_size"))
    block_rows, block_columns = map(int, block.split("x")) if isinstance(block, str) else block
    return WeightFormat(
        method="fp8", group_size=read_group_size(block_columns), block_rows=int(block_rows)
    )


def _read_int8(weights: Config) -> WeightFormat:
    check_keys(
        weights,
        _NUMBER_KEYS,
        strategy=("tensor", "channel"),
        group_size=(-1,),
        symmetric=(True,),
        actorder=_ORDERS_IN_CODES,
        scale_dtype=_SCALE_DTYPES,
    )
    return WeightFormat(method="int8")


def _with_activations(format_: WeightFormat, activations: Config | None) -> WeightFormat:
    """Adds 8-bit activations. Dynamic scales follow the weights' groups, which must be as fine."""
    if not activations:
        return format_
    is_dynamic = bool(activations.get("dynamic"))
    check_keys(
        activations,
        _NUMBER_KEYS,
        strategy=("tensor", "token", "group") if is_dynamic else ("tensor",),
        dynamic=(True, False),
        symmetric=(True,),
        scale_dtype=_SCALE_DTYPES,
    )
    group_size = read_group_size(activations.get("group_size"))
    if group_size and (not format_.group_size or group_size % format_.group_size):
        refuse(f"activations in groups of {group_size}", "the weights have the same groups")
    return replace(format_, activations="dynamic" if is_dynamic else "static")


def _read_fp4(group: Config) -> WeightFormat:
    """Reads MXFP4 or NVFP4, which the size of their groups tells apart."""
    weights = group["weights"]
    is_mxfp4 = weights["group_size"] == _MXFP4.group_size
    format_ = _MXFP4 if is_mxfp4 else _NVFP4
    check_keys(group, _GROUP_KEYS, format=(f"{format_.method}-pack-quantized",))
    check_keys(
        weights,
        _NUMBER_KEYS,
        group_size=(format_.group_size,),
        strategy=("group",) if is_mxfp4 else ("tensor_group",),
        scale_dtype=("torch.uint8",) if is_mxfp4 else ("torch.float8_e4m3fn",),
        symmetric=(True,),
        actorder=_ORDERS_IN_CODES,
    )
    return format_


def _read_packed_int(weights: Config) -> WeightFormat:
    check_keys(
        weights,
        _NUMBER_KEYS,
        strategy=("channel", "group"),
        symmetric=(True, False),
        actorder=_ORDERS_IN_CODES + _ORDERS_IN_G_IDX,
        scale_dtype=_SCALE_DTYPES,
    )
    return WeightFormat(
        method="pack-quantized",
        int_bits=int(weights.get("num_bits", 8)),
        group_size=read_group_size(weights.get("group_size")),
        desc_act=weights.get("actorder") in _ORDERS_IN_G_IDX,
        omits_zero_points=weights.get("symmetric") is not False,
    )
