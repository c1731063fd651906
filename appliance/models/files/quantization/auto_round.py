"""Reads the configs of Intel's AutoRound, which packs its weights as GPTQ or AWQ does."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from msgspec.structs import replace

from appliance.config.model import EMBEDDING, HEAD
from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.int_options import check_int_keys, read_selection
from appliance.models.files.quantization.rules import Config, Rules, read_group_size, refuse

_MODULE_NAME = re.compile(r"[\w.]*layers\.\d+\.\w+\.[\w.]+")
_GPTQ = WeightFormat(method="gptq", zero_point_offset=1)
_GPTQ_V2 = WeightFormat(method="gptq")
_AWQ = WeightFormat(method="awq")
_PACKINGS: Mapping[str, WeightFormat] = MappingProxyType(
    {
        "auto": _GPTQ,
        "auto_round:auto_gptq": _GPTQ,
        "auto_round:gptq": _GPTQ,
        "auto_round": _GPTQ_V2,
        "auto_round:gptqmodel": _GPTQ_V2,
        "auto_round:auto_awq": _AWQ,
        "auto_round:awq": _AWQ,
    }
)


def read_auto_round(config: Config) -> Rules:
    """Reads the format, and `extra_config`, which changes it for some modules.

    A key of `extra_config` is a module's full name, or else a regular expression that is searched
    for. A name comes before any expression, and of those the first that matches wins.
    """
    # Older releases named the packing in `backend`.
    config = config | {"packing_format": config.get("packing_format") or config.get("backend")}
    default = _read_format(config)
    is_selected = read_selection(config)
    extra = {
        key: _read_format(config | options) if _is_quantized(options) else None
        for key, options in (config.get("extra_config") or {}).items()
        if options
    }
    patterns = [(re.compile(key), extra[key]) for key in extra if not _MODULE_NAME.fullmatch(key)]
    for key, format_ in extra.items():
        if format_ and key.endswith(EMBEDDING.removeprefix("model.")):
            refuse(f"a quantized {key:.80}")

    def format_of(name: str) -> WeightFormat | None:
        if name in extra:
            return extra[name]
        if not is_selected(name):
            return None
        return next((format_ for pattern, format_ in patterns if pattern.search(name)), default)

    quantizes_head = any(format_ and key.endswith(HEAD) for key, format_ in extra.items())
    return Rules(format_of, quantizes_head=quantizes_head)


def _is_quantized(options: Config) -> bool:
    return bool(options.get("bits", 0) < 16)


def _read_format(config: Config) -> WeightFormat:
    check_int_keys(config, "extra_config", packing_format=tuple(_PACKINGS))
    packing = _PACKINGS[(config["packing_format"] or "auto").lower()]
    bits = int(config.get("bits") or 4)
    if packing == _AWQ and bits != 4:
        refuse(f"bits {bits} in AWQ's packing", "it is 4")
    return replace(packing, int_bits=bits, group_size=read_group_size(config["group_size"]))
