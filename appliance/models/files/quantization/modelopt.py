"""Reads the configs of NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

import fnmatch
from collections.abc import Mapping
from types import MappingProxyType

from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.module_names import ModuleSet, as_list
from appliance.models.files.quantization.rules import (
    Config,
    Rules,
    check_keys,
    read_kv_scheme,
    refuse,
)

_FORMATS: Mapping[str, WeightFormat] = MappingProxyType(
    {
        "FP8": WeightFormat(method="fp8", activations="static"),
        "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat(method="fp8", activations="dynamic"),
    }
)
_ALGORITHMS = tuple(_FORMATS)
_KEYS = frozenset(
    {
        "exclude_modules",
        "ignore",
        "kv_cache_quant_algo",
        "kv_cache_scheme",
        "config_groups",  # It repeats `quant_algo` in the words of compressed-tensors.
        "group_size",  # Older releases wrote one for every algorithm.
        "producer",
        "quant_library",
        "quant_method",
    }
)


def read_modelopt(config: Config) -> Rules:
    """Reads either file's spelling. Excluded modules are names, or patterns as in a shell."""
    config = config | config.get("quantization", {}) | {"quantization": None}
    check_keys(config, _KEYS, quant_algo=_ALGORITHMS)
    kv_scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if kv_scheme and not (config.get("quant_algo") or config.get("config_groups")):
        return Rules(lambda name: None, has_kv_scales=read_kv_scheme(kv_scheme))
    if not config["quant_algo"]:
        refuse("no quant_algo", f"it is {' or '.join(map(repr, _ALGORITHMS))}")
    format_ = _FORMATS[config["quant_algo"].upper()]
    entries = as_list(config.get("exclude_modules")) + as_list(config.get("ignore"))
    excluded = ModuleSet(entries, [fnmatch.translate(entry) for entry in entries if "*" in entry])
    return Rules(
        lambda name: None if name in excluded else format_,
        has_kv_scales=read_kv_scheme(kv_scheme),
    )
