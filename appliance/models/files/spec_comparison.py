"""Compares the computation of a checkpoint with that of the served model.

Both configs are read as at startup, so their spelling and the defaults that they leave out do not
matter. The spec does not describe a tower or a decoder on the Transformers backend, so their
config keys are compared too.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import BackendSpec, DecoderSpec, ModelInfo, ModelSpec
from appliance.models.families import family_of
from appliance.models.families.family import Family
from appliance.models.files.config_json import config_from_json
from appliance.models.files.model_info import read_config, without_unreached_window
from appliance.models.files.quantization import QUANTIZED, with_quantization
from appliance.models.files.transformers_settings import (
    backend_settings,
    is_incidental,
    tower_settings,
)

_RELATIVE_TOLERANCE = 1e-6  # Some converters round a config's numbers to float32.
_MAX_NAMED = 4
_MAX_VALUE_LENGTH = 80


class _ByLayer(list[Any]):
    """One aspect of each layer. Only the first layer that differs is reported."""


class _Difference(NamedTuple):
    """One value in which the checkpoint differs from the served model."""

    name: str
    found: Any
    served: Any


def find_difference(
    model: ModelInfo, start_values: dict[str, Any], values: dict[str, Any]
) -> str | None:
    """Describes how a checkpoint's computation differs from `model`'s, or returns None.

    `values` is the checkpoint's config.json, and `start_values` is the served model's, before any
    override. Each part of the computation may be that of either model, with or without overrides.
    """
    family = family_of(model.config, on_backend=model.uses_transformers_backend)
    served_config = config_from_json(model.config)
    accepted = [_computation(model, served_config, model.spec)]
    known_configs = [served_config.to_dict()]
    with suppress(StartError):  # It may be only the overrides that make it a supported model.
        start_config = _read_config(model, start_values, family)
        known_configs.append(start_config.to_dict())
        accepted.append(_computation(model, start_config, _read_spec(start_config, family)))

    # Trainers rename `architectures` after their wrappers, so the type decides the family.
    known_types = {None, model.model_type, family.model_type, start_values.get("model_type")}
    try:
        if values.get("model_type") not in known_types:
            family = family_of(values)
        config = _read_config(model, values, family)
    except StartError as error:
        return f"its config cannot be read: {error}"

    try:
        found = _computation(model, config, _read_spec(config, family))
    except StartError as error:
        problems = [str(error)]
    else:
        problems = [*map(_explain, _unaccepted(found, accepted))]
    if not problems:
        return None
    message = "; ".join(problems[:_MAX_NAMED])
    if keys := _changed_keys(config.to_dict(), known_configs):
        message += f" (its config differs in {', '.join(keys[: 2 * _MAX_NAMED])})"
    return f"only the weights can change, but {message}"


def _read_config(model: ModelInfo, values: dict[str, Any], family: Family) -> Any:
    values = {"architectures": model.architectures} | values
    if values.get("mm_vision_tower"):  # The original LLaVA leaves this to the tower's own folder.
        values["vision_config"] = model.config.get("vision_config")
    try:
        return read_config(deepcopy(values), family)
    except Exception as error:  # Configs validate themselves with errors of many kinds.
        raise StartError(" ".join(str(error).split())[:200]) from None


def _read_spec(config: Any, family: Family) -> ModelSpec:
    try:
        spec = family.describe(config)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartError(f"its config is not valid: {error!r:.200}") from None
    # The original LLaVA's settings are all moved into its text config.
    for part in config, config.get_text_config():
        if quantization := getattr(part, QUANTIZED, None):
            values = {"architectures": config.architectures, QUANTIZED: quantization}
            return with_quantization(spec, values, None)
    return spec


def _computation(model: ModelInfo, config: Any, spec: ModelSpec) -> dict[str, Any]:
    """The parts of a model that decide its outputs within the served context, as plain data."""
    spec = replace(without_unreached_window(spec, model.context_length), max_positions=0)
    if isinstance(spec, DecoderSpec) and not model.media:
        spec = spec.without_media()
    parts = _decoder_parts(spec) if isinstance(spec, DecoderSpec) else msgspec.to_builtins(spec)
    if spec.num_labels:
        parts["id2label"] = config.id2label
    if isinstance(spec, DecoderSpec) and spec.uses_transformers_backend:
        parts |= backend_settings(config)
    if model.media:
        parts |= tower_settings(config)
    return parts


def _decoder_parts(spec: DecoderSpec) -> dict[str, Any]:
    """The spec as plain data, with a part for each aspect of the layers."""
    quantization = spec.quantization
    if quantization and any(format_.quantize_on_load for format_ in quantization.formats):
        quantization = None  # By --quantization, from 16 bits.
    spec = replace(spec, quantization=quantization, always_loads_lm_head=False, renames=())
    spec = replace(spec, num_mtp_layers=0, mtp_layer=None, has_towers=False)
    spec = replace(spec, backend=spec.backend and BackendSpec())  # Its config tells its modules.
    parts: dict[str, Any] = msgspec.to_builtins(spec) | {"num_layers": spec.num_layers}
    for layer in parts.pop("layers"):
        mixer = layer.pop("mixer") or {}
        aspects = {name: mixer.pop(name, None) for name in ("rope", "window")}
        aspects["attention"] = mixer
        for name, value in (aspects | layer).items():
            parts.setdefault(name, _ByLayer()).append(value)
    return parts


def _unaccepted(found: dict[str, Any], accepted: list[dict[str, Any]]) -> Iterator[_Difference]:
    """How the parts that match none of `accepted` differ from those of the first."""
    for name in found | accepted[0]:
        differences = [[*_differences(name, found.get(name), one.get(name))] for one in accepted]
        if all(differences):
            yield from differences[0]


def _changed_keys(config: dict[str, Any], known: list[dict[str, Any]]) -> list[str]:
    """The keys that a user should look at, since a spec's fields have other names."""
    names = [difference.name for difference in _unaccepted(config, known)]
    return [name for name in names if not is_incidental(name.rpartition(".")[2])]


def _differences(name: str, found: Any, served: Any) -> Iterator[_Difference]:
    if isinstance(found, dict) and isinstance(served, dict):
        for key in found | served:
            yield from _differences(f"{name}.{key}", found.get(key), served.get(key))
    elif isinstance(found, _ByLayer) and isinstance(served, _ByLayer):
        for found_layer, served_layer in zip(found, served, strict=False):
            if differences := list(_differences(name, found_layer, served_layer)):
                yield from differences
                break
    elif not _is_equal(found, served):
        yield _Difference(name, found, served)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
    return bool(first == second)


def _explain(difference: _Difference) -> str:
    found = repr(difference.found)[:_MAX_VALUE_LENGTH]
    served = repr(difference.served)[:_MAX_VALUE_LENGTH]
    return f"its {difference.name} is {found} where the served model has {served}"
