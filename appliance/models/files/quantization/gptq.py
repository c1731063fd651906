"""Reads the configs whose `quant_method` is `gptq`."""

import re

from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.int_options import check_int_keys, read_selection
from appliance.models.files.quantization.module_names import ModuleSet
from appliance.models.files.quantization.rules import Config, Rules, read_group_size, refuse

_VERSIONS = ("gptq", "gptq_v2")


def read_gptq(config: Config) -> Rules:
    """Reads the format, and GPTQModel's `dynamic`, which changes it for some modules.

    A pattern that starts with "-:" leaves its modules unquantized, wherever it stands. Of the other
    patterns, the first that matches overrides the config's options.
    """
    default = _read_format(config)
    is_selected = read_selection(config)
    dynamic = config.get("dynamic") or {}
    excluded = ModuleSet((), [key.removeprefix("-:") for key in dynamic if key.startswith("-:")])
    overrides = [
        (re.compile(key.removeprefix("+:")), _read_format(config | options))
        for key, options in dynamic.items()
        if not key.startswith("-:")
    ]

    def format_of(name: str) -> WeightFormat | None:
        if name in excluded or not is_selected(name):
            return None
        return next((format_ for pattern, format_ in overrides if pattern.match(name)), default)

    return Rules(format_of)


def _read_format(config: Config) -> WeightFormat:
    check_int_keys(config, "desc_act", "dynamic", format=_VERSIONS, checkpoint_format=_VERSIONS)
    versions = {config[key].lower() for key in ("format", "checkpoint_format") if config.get(key)}
    if len(versions) > 1:  # Libraries differ in which of the two wins.
        refuse("a format that differs from its checkpoint_format", "they agree")
    return WeightFormat(
        method="gptq",
        int_bits=int(config.get("bits") or 4),
        group_size=read_group_size(config["group_size"]),
        desc_act=bool(config.get("desc_act")),
        zero_point_offset=0 if "gptq_v2" in versions else 1,
    )
