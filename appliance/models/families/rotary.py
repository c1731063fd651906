"""Reads a config's `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from appliance.config.errors import StartError
from appliance.config.model import RopeSpec


def read_rope(given: Mapping[str, Any], head_dim: int, positions: int) -> RopeSpec:
    kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
    dims = int(head_dim * given.get("partial_rotary_factor", 1.0))
    if dims % 2 or not 0 < dims <= head_dim:
        raise StartError(f"RoPE cannot turn {dims} of {head_dim} dimensions: check config.json")
    original = given.get("original_max_position_embeddings", positions)
    factor = given.get("factor") or positions / original
    match kind:
        case "default":
            return RopeSpec(theta, dims)
        case "linear":
            return RopeSpec(theta, dims, "linear", factor)
        case "llama3":
            slow, fast = given["low_freq_factor"], given["high_freq_factor"]
            return RopeSpec(theta, dims, "llama3", factor, original, slow, fast)
        case "yarn":
            magnitude = yarn_growth(factor)
            if given.get("mscale") and given.get("mscale_all_dim"):
                magnitude = yarn_growth(factor, given["mscale"])
                magnitude /= yarn_growth(factor, given["mscale_all_dim"])
            return RopeSpec(
                *(theta, dims, "yarn", factor, original),
                slow=given.get("beta_slow") or 1,
                fast=given.get("beta_fast") or 32,
                whole_dims=given.get("truncate", True),
                magnitude=given.get("attention_factor") or magnitude,
            )
        case "longrope":
            magnitude = math.sqrt(1 + math.log(max(factor, 1.0), original))
            return RopeSpec(
                *(theta, dims, "longrope", factor, original),
                magnitude=given.get("attention_factor") or magnitude,
                factors=(tuple(given["short_factor"]), tuple(given["long_factor"])),
            )
    raise StartError(
        f"RoPE scaling {kind!r} is not supported: linear, llama3, yarn and longrope are"
    )


def yarn_growth(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1.0))
