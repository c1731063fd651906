"""Reads the configs whose `quant_method` is `awq`."""

from appliance.config.quantization import WeightFormat
from appliance.models.files.quantization.int_options import check_int_keys, read_selection
from appliance.models.files.quantization.rules import Config, Rules, read_group_size, refuse


def read_awq(config: Config) -> Rules:
    # AutoRound stores zero points even where it says that there are none.
    zero_point = (True, False) if config.get("provider") == "auto-round" else (True,)
    gemm = ("gemm",)
    check_int_keys(
        config, bits=(4,), version=gemm, format=gemm, checkpoint_format=gemm, zero_point=zero_point
    )
    if config.get("backend") == "llm-awq":  # The only backend with a packing of its own.
        refuse("backend 'llm-awq'")
    format_ = WeightFormat(method="awq", group_size=read_group_size(config["group_size"]))
    is_selected = read_selection(config)
    return Rules(lambda name: format_ if is_selected(name) else None)
