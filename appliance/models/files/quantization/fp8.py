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
    "activation_scale_ub",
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
    is_static = str(config.get("activation_scheme")).lower() == "static"
    format_ = WeightFormat(
        method="fp8",
        group_size=read_group_size(block_columns),
        block_rows=int(block_rows),
        activations="static" if is_static else "dynamic",
        activation_bound=float(config.get("activation_scale_ub") or 0),
    )
    # The MoE kernels cannot bound the activations between an expert's two GEMMs.
    expert_format = format_.weight_only() if format_.activation_bound else format_
    ignored = ignored_modules(config)

    def format_of(name: str) -> WeightFormat | None:
        if name in ignored:
            return None
        return expert_format if ".experts." in name else format_

    return Rules(
        format_of,
        has_kv_scales=read_kv_scheme(config.get("kv_cache_scheme")),
    )
