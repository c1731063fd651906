"""Reads `adapter_config.json` as PEFT does. Each key is used, harmless, or refused by name."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from appliance.config.model import EMBEDDING, HEAD
from appliance.web.errors import ApiError
from appliance.web.patterns import compile_pattern

CONFIG = "adapter_config.json"
_PATTERN_SECONDS = 5
# They bear only on training, or on an option that is refused.
_HARMLESS = (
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
# The other ways to start also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")

Rank = Annotated[int, Field(ge=1, le=2**20)]
Alpha = Annotated[float, Field(ge=-1e9, le=1e9)]


class AdapterError(ApiError):
    def __init__(self, message: str, param: str = "source") -> None:
        super().__init__(400, message, param, "invalid_adapter")


class PeftConfig(BaseModel):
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
    try:
        values = json.loads(path.read_bytes())  # It finds UTF-16 and a BOM by itself.
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{CONFIG} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise AdapterError(f"{CONFIG} is not a JSON object")
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        if reason := _objection(name, value):
            raise AdapterError(f"{CONFIG} has {name[:80]!r}: {json.dumps(value)[:80]}; {reason}")
    try:
        return PeftConfig.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise AdapterError(f"{CONFIG}: {fault['loc'][0]}: {fault['msg']}") from None


def _objection(name: str, value: Any) -> str | None:
    match name:
        case "peft_type":
            return None if value == "LORA" else "only LORA is supported"
        case "task_type":
            return None if value == "CAUSAL_LM" else "only CAUSAL_LM is supported"
        case "bias":
            return None if value == "none" else f"trained biases are not supported: {_MERGE}"
        case "init_lora_weights" if value not in _PLAIN_STARTS:
            return (
                "that changes the base model too: save the adapter with "
                "path_initial_model_for_weight_conversion"
            )
    if name in (*PeftConfig.model_fields, *_HARMLESS.split(), "init_lora_weights") or not value:
        return None
    return _REFUSED.get(name, "this option is not supported")


class Targets:
    """Which modules a config changes, and how. Its patterns share one deadline."""

    def __init__(self, config: PeftConfig) -> None:
        self._config = config
        self._compiled: dict[str, Any] = {}
        self._deadline = time.monotonic() + _PATTERN_SECONDS

    def among(self, modules: Iterable[str]) -> list[str]:
        excluded = self._config.exclude_modules
        return [m for m in modules if self._is_chosen(m) and not self._names(excluded, m)]

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        config = self._config
        rank = int(self._setting(config.rank_pattern, module, config.r))
        alpha = self._setting(config.alpha_pattern, module, config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _is_chosen(self, module: str) -> bool:
        config, given = self._config, self._config.target_modules
        if isinstance(given, str) and given.lower() == "all-linear":
            return module not in (EMBEDDING, HEAD)
        if not self._names(given, module):
            return False
        layers, holders = config.layers_to_transform, config.layers_pattern or "[^.]*"
        if isinstance(given, str) or module in given or layers == []:
            return True
        for holder in [holders] if isinstance(holders, str) else holders:
            if found := self._match(rf"(?:.*?\.)?{holder}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False

    def _names(self, given: list[str] | str, module: str) -> bool:
        """A string is a pattern for the whole name; a list holds its last parts."""
        if isinstance(given, str):
            return bool(self._match(given, module))
        parts = module.split(".")
        return any(".".join(parts[start:]) in given for start in range(len(parts)))

    def _setting(self, patterns: Mapping[str, float], module: str, default: float) -> float:
        for pattern, value in patterns.items():
            if self._match(rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _match(self, pattern: str, module: str) -> Any:
        try:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError("it takes too long")
            if pattern not in self._compiled:
                self._compiled[pattern] = compile_pattern(pattern)
            return self._compiled[pattern].fullmatch(module, timeout=left)
        except (ValueError, TimeoutError, MemoryError) as error:
            raise AdapterError(f"{CONFIG}: cannot use {pattern[:80]!r} ({error})") from None
