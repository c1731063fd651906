"""Chooses the arithmetic of a quantized model from the device."""

import logging

import torch
from msgspec.structs import replace

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec

log = logging.getLogger(__name__)
_FIRST_WITH_FP8 = (8, 9)  # Ada's compute capability.


def choose_quantization(config: EngineConfig, device: torch.device) -> EngineConfig:
    """Returns the config with the formats that the device will run. A CPU emulates them all."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        config = _without_fp8_activations(config)
    for method in quantization_methods(config):
        note = ", which is weight-only: activations stay in --dtype" if "a16_" in method else ""
        log.info("Quantized layers run as %s%s", method, note)
    return config


def quantization_methods(config: EngineConfig) -> list[str]:
    """The schemes of the model's quantized layers, such as "w8a8_fp8"."""
    spec = config.model.decoder
    return spec.quantization.schemes if spec and spec.quantization else []


def _without_fp8_activations(config: EngineConfig) -> EngineConfig:
    if spec := config.model.decoder:
        config = replace(config, model=replace(config.model, spec=_weight_only_fp8(spec)))
    if config.speculation and (draft := config.speculation.model):
        draft = replace(draft, spec=_weight_only_fp8(draft.spec))
        config = replace(config, speculation=replace(config.speculation, model=draft))
    return config


def _weight_only_fp8(spec: DecoderSpec) -> DecoderSpec:
    if not spec.quantization:
        return spec
    if spec.quantization.requires_fp8_activations:
        raise StartError(
            "--quantization w8a8_fp8 needs a GPU of compute capability 8.9 or more: "
            "pass --quantization fp8, which is weight-only on this one"
        )
    return replace(spec, quantization=spec.quantization.without_fp8_activations())
