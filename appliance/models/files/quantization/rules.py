"""What the reader of a quantization config returns, and the checks that all readers make."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, NoReturn

from appliance.config.errors import StartError
from appliance.config.quantization import WeightFormat

Config = dict[str, Any]


class Rules(NamedTuple):
    """What a quantization config says. Modules have the names that the config gives them."""

    format_of: Callable[[str], WeightFormat | None]  # For a linear module of a decoder layer.
    quantizes_head: bool = False
    has_kv_scales: bool = False


def check_keys(config: Config, known: Container[str] = (), /, **allowed: tuple[Any, ...]) -> None:
    """Refuses a config that sets anything which could change the numbers unnoticed.

    A key of `allowed` must have one of its values, or be null. The `known` keys may have any value:
    the reader honours them, or they only record how the checkpoint was made. Any other key must be
    off, that is null, false, zero or empty.
    """
    for key, values in allowed.items():
        value = config.get(key)
        if value is not None and str(value).lower() not in [str(one).lower() for one in values]:
            refuse(f"{key} {value!r:.80}", f"it is {' or '.join(map(repr, values))}")
    for key, value in config.items():
        if value and key not in known and key not in allowed:
            refuse(f"{key:.80} {value!r:.80}")


def refuse(what: str, instead: str | None = None) -> NoReturn:
    """Ends the start, naming what is not supported in the config."""
    advice = f"where {instead}" if instead else "without it"
    raise StartError(
        f"quantization_config has {what}, which is not supported: choose a checkpoint {advice}"
    )


def read_group_size(size: int | None) -> int:
    """The number of inputs that share a scale, or 0 for all, which configs write as -1 or null."""
    if not size or size < 0:
        return 0
    if size % 32:
        raise StartError(f"quantization in groups of {size} is not supported: multiples of 32 are")
    return int(size)


def read_kv_scheme(scheme: Config | str | None) -> bool:
    """Says whether a config has scales for an FP8 KV cache, and refuses any other KV format."""
    if not scheme:
        return False
    if isinstance(scheme, dict):
        is_supported = (
            (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
            and scheme.get("strategy") in (None, "tensor", "attn_head")
            and scheme.get("symmetric", True)
            and not scheme.get("dynamic")
        )
    else:
        is_supported = scheme.lower() in ("fp8", "static")
    if not is_supported:
        refuse(
            f"the kv_cache_scheme {scheme!r:.300}",
            "it is FP8, with static and symmetric scales by tensor or by head",
        )
    return True
