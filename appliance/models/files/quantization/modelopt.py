"""Reads the configs of NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

import fnmatch
from collections.abc import Mapping
from types import MappingProxyType

from appliance.config.model import EMBEDDING, HEAD
from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.module_names import ModuleSet, as_list
from appliance.models.files.quantization.rules import (
    Config,
    Rules,
    check_keys,
    read_kv_scheme,
    refuse,
)

_NVFP4 = WeightFormat(method="nvfp4", group_size=16)
_FORMATS: Mapping[str, WeightFormat] = MappingProxyType(
    {
        "FP8": WeightFormat(method="fp8", activations="static"),
        "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat(method="fp8", activations="dynamic"),
        "NVFP4": _NVFP4,  # Its 4-bit activations are not computed.
        "W4A16_NVFP4": _NVFP4,
    }
)
_MIXED = "MIXED_PRECISION"
_KEYS = frozenset(
    {
        "exclude_modules",
        "ignore",
        "kv_cache_quant_algo",
        "kv_cache_scheme",
        "config_groups",  # It repeats `quant_algo` in the words of compressed-tensors.
        "producer",
        "quant_library",
        "quant_method",
        "quantized_layers",
    }
)


def read_modelopt(config: Config) -> Rules:
    """Reads either file's spelling. Excluded modules are names, or patterns as in a shell."""
    config = config | config.get("quantization", {}) | {"quantization": None}
    kv_scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if kv_scheme and not (config.get("quant_algo") or config.get("config_groups")):
        check_keys(config, _KEYS | {"group_size"})
        return Rules(lambda name: None, has_kv_scales=read_kv_scheme(kv_scheme))
    formats = _read_formats(config)
    if any(name.endswith(EMBEDDING.removeprefix("model.")) for name in formats):
        refuse(f"a quantized {EMBEDDING}")
    entries = as_list(config.get("exclude_modules")) + as_list(config.get("ignore"))
    excluded = ModuleSet(entries, [fnmatch.translate(entry) for entry in entries if "*" in entry])

    def format_of(name: str) -> WeightFormat | None:
        if name in excluded:
            return None
        while name and name not in formats:
            name = name.rpartition(".")[0]
        return formats.get(name)

    return Rules(
        format_of,
        quantizes_head=any(name.endswith(HEAD) for name in formats),
        has_kv_scales=read_kv_scheme(kv_scheme),
    )


def _read_formats(config: Config) -> dict[str, WeightFormat]:
    """Returns formats by the name of a module, or of one that contains it. "" is the model."""
    if config["quant_algo"] != _MIXED:
        return {"": _read_format(config)}
    check_keys(config, _KEYS | {"quant_algo", "group_size"})
    return {name: _read_format(options) for name, options in config["quantized_layers"].items()}


def _read_format(options: Config) -> WeightFormat:
    # Older releases wrote a group size for every algorithm.
    check_keys(options, _KEYS | {"group_size"}, quant_algo=tuple(_FORMATS))
    if not options["quant_algo"]:
        refuse("no quant_algo", f"it is {' or '.join(map(repr, _FORMATS))}")
    format_ = _FORMATS[options["quant_algo"].upper()]
    if format_.group_size:
        check_keys({"group_size": options.get("group_size")}, group_size=(format_.group_size,))
    return format_
