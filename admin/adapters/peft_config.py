"""Reads `adapter_config.json` as PEFT does. Each key is used, harmless, or refused by name."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from appliance.web.errors import ApiError
from appliance.web.patterns import compile_pattern

CONFIG = "adapter_config.json"
_PATTERN_TIMEOUT_SECONDS = 5
# They bear only on training, or on an option that is refused.
_IGNORED = (
    "auto_mapping base_model_name_or_path revision peft_version inference_mode lora_dropout "
    "megatron_core qalora_group_size runtime_config eva_config loftq_config corda_config "
    "astra_config lora_ga_config velora_config "
    "fan_in_fan_out"  # PEFT clears it for every layer that these models have.
)
_MERGE = "merge the adapter into its model, and serve that"
_REFUSED: Mapping[str, str] = MappingProxyType(
    {
        "modules_to_save": f"whole modules are not supported: {_MERGE}",
        "trainable_token_indices": f"trained token embeddings are not supported: {_MERGE}",
        "use_dora": f"DoRA is not supported: {_MERGE}",
        "lora_bias": f"a bias on B is not supported: {_MERGE}",
    }
)
# The other values of `init_lora_weights` also change the base model's weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")

Rank = Annotated[int, Field(ge=1, le=2**20)]
Alpha = Annotated[float, Field(ge=-1e9, le=1e9)]


class AdapterError(ApiError):
    """A 400 that says why an adapter cannot be used."""

    def __init__(self, message: str, param: str = "source") -> None:
        super().__init__(400, message, param, "invalid_adapter")


class PeftConfig(BaseModel):
    """The fields of PEFT's `LoraConfig` that bear on inference, with PEFT's defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    target_modules: list[str] | str = ["q_proj", "v_proj"]
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    ensure_weight_tying: bool = False


def read_config(path: Path) -> PeftConfig:
    """Reads and validates the config, and refuses any option that is not supported."""
    try:
        values = json.loads(path.read_bytes())  # It finds UTF-16 and a BOM by itself.
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{CONFIG} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise AdapterError(f"{CONFIG} is not a JSON object")
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        if reason := _refusal_reason(name, value):
            raise AdapterError(f"{CONFIG} has {name[:80]!r}: {json.dumps(value)[:80]}; {reason}")
    try:
        return PeftConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise AdapterError(f"{CONFIG}: {first['loc'][0]}: {first['msg']}") from None


def _refusal_reason(name: str, value: Any) -> str | None:
    """Why an option's value is refused, or None if it is accepted."""
    match name:
        case "peft_type":
            return None if value == "LORA" else "only LORA is supported"
        case "task_type":
            return None if value == "CAUSAL_LM" else "only CAUSAL_LM is supported"
        case "bias":
            return None if value == "none" else f"trained biases are not supported: {_MERGE}"
        case "init_lora_weights" if value not in _SUPPORTED_INITS:
            return (
                "that changes the base model too: save the adapter with "
                "path_initial_model_for_weight_conversion"
            )
    if name in (*PeftConfig.model_fields, *_IGNORED.split(), "init_lora_weights") or not value:
        return None
    return _REFUSED.get(name, "this option is not supported")


class Targets:
    """The modules that a config adapts, with each one's rank and scale.

    The config's patterns share one deadline.
    """

    def __init__(self, config: PeftConfig) -> None:
        self._config = config
        self._compiled: dict[str, Any] = {}
        self._deadline = time.monotonic() + _PATTERN_TIMEOUT_SECONDS

    def among(self, modules: Iterable[str]) -> list[str]:
        """Filters `modules` to the adapted ones."""
        excluded = self._config.exclude_modules
        return [m for m in modules if self._is_targeted(m) and not self._matches(excluded, m)]

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        config = self._config
        rank = int(self._pattern_value(config.rank_pattern, module, config.r))
        alpha = self._pattern_value(config.alpha_pattern, module, config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _is_targeted(self, module: str) -> bool:
        config = self._config
        targets = config.target_modules
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return not module.endswith(("embed_tokens", "embeddings", "lm_head"))
        if not self._matches(targets, module):
            return False
        layers = config.layers_to_transform
        if isinstance(targets, str) or module in targets or layers == []:
            return True
        layers = [layers] if isinstance(layers, int) else layers
        patterns = config.layers_pattern or "[^.]*"
        patterns = [patterns] if isinstance(patterns, str) else patterns
        for pattern in patterns:
            if found := self._match(rf"(?:.*?\.)?{pattern}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) in layers
        return False

    def _matches(self, given: list[str] | str, module: str) -> bool:
        """Whether `given` names a module: a string as a full pattern, a list by suffixes."""
        if isinstance(given, str):
            return bool(self._match(given, module))
        parts = module.split(".")
        return any(".".join(parts[start:]) in given for start in range(len(parts)))

    def _pattern_value(self, patterns: Mapping[str, float], module: str, default: float) -> float:
        for pattern, value in patterns.items():
            if self._match(rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _match(self, pattern: str, module: str) -> Any:
        try:
            seconds_left = self._deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError("it takes too long")
            if pattern not in self._compiled:
                self._compiled[pattern] = compile_pattern(pattern)
            return self._compiled[pattern].fullmatch(module, timeout=seconds_left)
        except (ValueError, TimeoutError, MemoryError) as error:
            raise AdapterError(f"{CONFIG}: cannot use {pattern[:80]!r} ({error})") from None
