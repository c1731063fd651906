"""Reads gpt-oss's config, in which only the routed experts are quantized."""

from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.module_names import IGNORE_LIST_KEYS, ignored_modules
from appliance.models.files.quantization.rules import Config, Rules, check_keys

_FORMAT = WeightFormat(method="mxfp4", group_size=32)


def read_mxfp4(config: Config) -> Rules:
    check_keys(config, IGNORE_LIST_KEYS | {"quant_method", "dequantize"})
    ignored = ignored_modules(config)
    return Rules(lambda name: _FORMAT if ".experts." in name and name not in ignored else None)
