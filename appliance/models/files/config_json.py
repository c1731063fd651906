"""Turns the values of a config.json into the config of `transformers`."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig


def config_from_json(values: dict[str, Any]) -> Any:
    """Leaves `values` as they are. `transformers` writes infinity as {"__float__": "Infinity"}."""
    return AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(values))
