"""Reads the configs whose `quant_method` is `fp8` or `fbgemm_fp8`."""

from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.module_names import IGNORE_LIST_KEYS, ignored_modules
from appliance.models.files.quantization.rules import (
    Config,
    Rules,
    check_keys,
    read_group_size,
    read_kv_scheme,
)

_KEYS = IGNORE_LIST_KEYS | {
    "quant_method",
    "weight_block_size",
    "kv_cache_scheme",
    "activation_scale_ub",  # It bounds the scales of 8-bit activations.
    "dequantize",  # It tells `transformers` to hold the same weights in 16 bits.
}


def read_fp8(config: Config) -> Rules:
    check_keys(
        config,
        _KEYS,
        fmt=("e4m3",),
        activation_scheme=("dynamic", "static"),
        scale_fmt=("float", "ue8m0"),  # With the latter, the scales are powers of two.
    )
    block_rows, block_columns = config.get("weight_block_size") or (1, 0)
    format_ = WeightFormat(
        method="fp8", group_size=read_group_size(block_columns), block_rows=int(block_rows)
    )
    ignored = ignored_modules(config)
    return Rules(
        lambda name: None if name in ignored else format_,
        has_kv_scales=read_kv_scheme(config.get("kv_cache_scheme")),
        has_fp8_activations=True,
    )
