"""Reads a checkpoint's `quantization_config`, and --quantization, into a `QuantSpec`.

Each library's config has a reader, which refuses what cannot run and returns its `Rules`. Those
are then applied to each linear module of the model.
"""

import logging
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.files import read_optional_json
from appliance.config.model import DecoderSpec, EncoderSpec, ModelSpec
from appliance.config.quantization import QuantSpec, WeightFormat
from appliance.config.settings import Settings
from appliance.config.streams import NGRAM_LOOKUP
from appliance.models.files.hub import ModelFiles
from appliance.models.files.quantization.auto_round import read_auto_round
from appliance.models.files.quantization.awq import read_awq
from appliance.models.files.quantization.compressed_tensors import read_compressed_tensors
from appliance.models.files.quantization.fp8 import read_fp8
from appliance.models.files.quantization.gptq import read_gptq
from appliance.models.files.quantization.modelopt import read_modelopt
from appliance.models.files.quantization.mxfp4 import read_mxfp4
from appliance.models.files.quantization.resolution import resolve
from appliance.models.files.quantization.rules import Config, Rules

log = logging.getLogger(__name__)
QUANTIZED = "quantization_config"
_EARLY_KEY = "compression_config"  # Where early releases of compressed-tensors wrote it.
_MODELOPT_FILE = "hf_quant_config.json"
_READERS: Mapping[str, Callable[[Config], Rules]] = MappingProxyType(
    {
        "auto-round": read_auto_round,
        "awq": read_awq,
        "compressed-tensors": read_compressed_tensors,
        "fbgemm_fp8": read_fp8,
        "fp8": read_fp8,
        "gptq": read_gptq,
        "modelopt": read_modelopt,
        "mxfp4": read_mxfp4,
    }
)
_FP8_ON_LOAD = WeightFormat(method="fp8", quantize_on_load=True, activations="dynamic")
# These give one number for each head. Published checkpoints keep them in 16 bits too.
_HEAD_GATES = (".in_proj_a", ".in_proj_b", ".in_proj_ba", ".g_proj")
_STREAM_MODULES = ("_hyper_connection.", ".indexer.", ".ple.")  # So they do these of Qwen4.

_FP8_SCHEMES: Mapping[str | None, Callable[[QuantSpec], QuantSpec]] = MappingProxyType(
    {"w8a8_fp8": QuantSpec.with_fp8_activations, "w8a16_fp8": QuantSpec.without_fp8_activations}
)


def find_quantization_config(values: dict[str, Any], files: ModelFiles) -> dict[str, Any]:
    """The values of a config.json, with a `quantization_config` that is kept in another place."""
    if values.get(QUANTIZED) not in (None, {}, {"quant_method": "modelopt"}):
        return values
    text = values.get("text_config")
    if isinstance(text, dict) and text.get(QUANTIZED):
        return values | {QUANTIZED: text[QUANTIZED]}
    if "config_groups" in (values.get(_EARLY_KEY) or ()):
        return values | {QUANTIZED: values[_EARLY_KEY]}
    files.fetch(_MODELOPT_FILE)
    config = read_optional_json(files.folder / _MODELOPT_FILE, "the model's")
    return values | {QUANTIZED: config | {"quant_method": "modelopt"}} if config else values


def with_quantization(spec: ModelSpec, values: dict[str, Any], requested: str | None) -> ModelSpec:
    """The spec with its quantization, from a config.json's `values` or the flag's `requested`."""
    config = values.get(QUANTIZED)
    if not (config or requested):
        return spec
    if isinstance(spec, EncoderSpec) or spec.eagle:
        raise StartError("an encoder or an EAGLE head cannot be quantized: choose a 16-bit one")
    if spec.backend and not spec.backend.gemms:
        raise StartError("the model has no linear layers of torch's kind: choose a 16-bit one")
    try:
        method = _quant_method(config) if config else "fp8"
        rules = _READERS[method](config) if config else Rules(_format_on_load)
        quantization = resolve(rules, spec, config or {}, values)
    except re.error as error:
        raise StartError(
            f"quantization_config has the pattern {error.pattern!r:.200}, which is not valid: "
            f"{error}"
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise StartError("the model's quantization_config is incomplete: fetch it again") from None
    names = {None, method, *(format_.method for format_ in quantization.formats)}
    if "fp8" in names and requested in _FP8_SCHEMES:
        quantization = _FP8_SCHEMES[requested](quantization)
    elif requested not in names and requested not in quantization.schemes:
        actual = f"is {method}" if config else "is not quantized"
        raise StartError(
            f"--quantization is {requested}, but the checkpoint {actual}: leave it out"
        )
    if config and method == "fp8":
        spec = _with_fp8_tables(spec, rules)
    return replace(spec, quantization=quantization)


def check_unused_scales(spec: ModelSpec, settings: Settings) -> None:
    """Refuses KV scales that the cache cannot use, and logs those that it does not need."""
    if not (
        isinstance(spec, DecoderSpec) and spec.quantization and spec.quantization.has_kv_scales
    ):
        return
    if settings.kv_cache_dtype != "fp8_e4m3":
        log.info("The checkpoint's kv_cache_scheme is used only with --kv-cache-dtype fp8_e4m3")
    elif any(attention.mla for attention in spec.attention_groups):
        raise StartError(
            "the checkpoint has a kv_cache_scheme, whose scales MLA does not support: "
            "use --kv-cache-dtype fp8_e5m2, which needs no scales, or auto"
        )


def _with_fp8_tables(spec: DecoderSpec, rules: Rules) -> DecoderSpec:
    """An FP8 checkpoint has its tables of n-grams in FP8 too, unless its config exempts them."""
    for index, ngrams in spec.ngram_layers.items():
        table = f"layers.{index}.{NGRAM_LOOKUP}.ngram_embedding"
        if all(rules.format_of(prefix + table) for prefix in ("model.", "model.language_model.")):
            spec = spec.with_layers([index], ngrams=replace(ngrams, is_fp8=True))
    return spec


def _format_on_load(name: str) -> WeightFormat | None:
    is_kept = name.endswith(_HEAD_GATES) or any(part in name for part in _STREAM_MODULES)
    return None if is_kept else _FP8_ON_LOAD


def _quant_method(config: Config) -> str:
    if "quant_method" not in config:
        if config.keys() & {"quant_algo", "quantization"}:
            return "modelopt"
        raise StartError(
            "quantization_config has no quant_method, as from MLX or an early bitsandbytes, which "
            f"are not supported: {', '.join(_READERS)} are"
        )
    method = str(config["quant_method"]).lower()
    if method not in _READERS:
        raise StartError(
            f"the quantization {method!r:.80} is not supported: {', '.join(_READERS)} are"
        )
    return method
