"""Applies --json-model-override-args to the values of a config.json."""

from typing import Any

from appliance.config.errors import StartError

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def apply_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy of `values` with the overrides, which reach a nested text config too."""
    merged = values | _without_rope(overrides)
    text_config = values.get("text_config")
    if isinstance(text_config, dict):
        text_overrides = {key: value for key, value in overrides.items() if key != "text_config"}
        text_overrides |= overrides.get("text_config", {})
        return merged | {"text_config": apply_overrides(text_config, text_overrides)}
    if overrides.keys().isdisjoint(_ROPE_KEYS):
        return merged

    by_layer_type = values.get("rope_parameters")
    if isinstance(by_layer_type, dict) and "full_attention" in by_layer_type:
        rope = _override_rope({"rope_parameters": by_layer_type["full_attention"]}, overrides)
        return merged | {"rope_parameters": by_layer_type | {"full_attention": rope}}
    rope = _override_rope(values, overrides)
    merged = _without_rope(merged)
    if "rope_theta" in rope:
        merged["rope_theta"] = rope["rope_theta"]
    return merged | {"rope_scaling": rope}


def _without_rope(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _ROPE_KEYS}


def _override_rope(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The RoPE parameters after the overrides, from either of their two spellings.

    A new scaling replaces the old one, but keeps the base frequency and the rotary fraction.
    """
    scaling: dict[str, Any] = {}
    unscaled: dict[str, Any] = {}
    for source in values, overrides:
        if "rope_scaling" in source or "rope_parameters" in source:
            scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
            if not isinstance(scaling, dict):
                raise StartError("rope_scaling must be a JSON object: check the model's config")
        for level in scaling, source:
            unscaled |= {key: level[key] for key in _UNSCALED_ROPE_KEYS if level.get(key)}
        scaling = scaling | unscaled
    return {"rope_type": scaling.get("type", "default")} | scaling
