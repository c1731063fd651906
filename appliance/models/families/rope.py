"""Reads a config's `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import RopeSpec


def read_rope(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> RopeSpec:
    kind = parameters.get("rope_type", "default")
    rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    if kind == "proportional":  # It has the whole head's frequencies, and rotates only the fastest.
        whole = {"rope_type": "linear", "partial_rotary_factor": 1.0}
        rope = read_rope({"factor": 1.0, **parameters, **whole}, head_dim, max_positions)
        return replace(rope, num_still_pairs=max(head_dim // 2 - rotary_dim // 2, 0))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise StartError(
            f"RoPE cannot rotate {rotary_dim} of {head_dim} dimensions: check config.json"
        )
    plain = RopeSpec(theta=float(parameters["rope_theta"]), rotary_dim=rotary_dim)
    original = parameters.get("original_max_position_embeddings", max_positions)
    factor = parameters.get("factor") or max_positions / original
    scaled = replace(plain, kind=kind, factor=factor, original_max_positions=original)
    match kind:
        case "default":
            return plain
        case "linear":
            return replace(plain, kind=kind, factor=factor)
        case "llama3":
            return replace(
                scaled,
                beta_slow=parameters["low_freq_factor"],
                beta_fast=parameters["high_freq_factor"],
            )
        case "yarn":
            mscale = yarn_mscale(factor)
            if parameters.get("mscale") and parameters.get("mscale_all_dim"):
                mscale = yarn_mscale(factor, parameters["mscale"])
                mscale /= yarn_mscale(factor, parameters["mscale_all_dim"])
            return replace(
                scaled,
                beta_slow=parameters.get("beta_slow") or 1,
                beta_fast=parameters.get("beta_fast") or 32,
                truncate=parameters.get("truncate", True),
                attention_factor=parameters.get("attention_factor") or mscale,
            )
        case "longrope":
            default_factor = math.sqrt(1 + math.log(max(factor, 1.0), original))
            return replace(
                scaled,
                attention_factor=parameters.get("attention_factor") or default_factor,
                short_factors=tuple(parameters["short_factor"]),
                long_factors=tuple(parameters["long_factor"]),
            )
    raise StartError(
        f"RoPE scaling {kind!r} is not supported: linear, llama3, yarn, longrope and "
        "proportional are"
    )


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    """Returns how much YaRN enlarges queries and keys, for a context that is `factor` as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1.0))
