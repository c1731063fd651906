"""Reads a model's config, tokenizer and generation defaults, before any weight is fetched."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError
from transformers import AutoConfig

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.frontend import TextConfig
from appliance.config.model import DecoderSpec, ModelInfo
from appliance.config.settings import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, Settings
from appliance.frontend.inputs.fields import SamplingDefaults
from appliance.models.families import Family, family_of
from appliance.models.files.hub import open_model
from appliance.models.files.media import find_tower, open_tower, read_media
from appliance.models.files.pooling import read_pooling
from appliance.models.files.quantization import QUANTIZED, with_quantization
from appliance.models.files.text import read_tokenizer

log = logging.getLogger(__name__)
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")


def choose_model(settings: Settings) -> str:
    if settings.model_path:
        return settings.model_path
    on_gpu = settings.device == "cuda"
    if settings.device == "auto":
        probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
        on_gpu = not subprocess.run([sys.executable, "-P", "-c", probe], check=False).returncode
    return DEFAULT_GPU_MODEL if on_gpu else DEFAULT_CPU_MODEL


def read_model(name: str, settings: Settings) -> tuple[ModelInfo, TextConfig | None]:
    files = open_model(name, settings.revision, settings.download_dir)
    folder = files.folder
    values = read_values(folder, settings.json_model_override_args)
    family, media, tower = family_of(values), None, None
    if family.media:
        tower = open_tower(files, values, settings)
        media, more = read_media(family.media, files, tower, settings)
        values |= more
    config, spec = describe(folder, values, family)
    spec = with_quantization(spec, values.get(QUANTIZED), settings.quantization)
    if spec.uses_transformers_backend:
        log.warning(
            "%s is not among our families: running `transformers`' code for it on our paged "
            "attention, which is slower, and takes no adapters",
            config.architectures[0],
        )
    if settings.enable_return_routed_experts and not spec.experts:
        raise StartError("--enable-return-routed-experts needs one of our mixtures: leave it out")
    pooling = read_pooling(files, config, spec, settings.is_embedding)
    if pooling and media:
        raise StartError("a model that takes media cannot embed: leave --is-embedding out")
    usual = min(spec.max_positions, (pooling and pooling.length) or spec.max_positions)
    context = settings.context_length or usual
    if context > spec.max_positions:
        raise StartError(
            f"--context-length is {context:,} but the model was made for {spec.max_positions:,}: "
            "lower it, or add RoPE scaling with --json-model-override-args"
        )
    if spec.rope.kind == "longrope" and context > (original := spec.rope.original_positions):
        log.info(
            "LongRoPE has its long factors: --context-length %d gives the short ones", original
        )
    spec = without_unreached_window(spec, context)
    files.fetch("generation_config.json")
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file, "the model's") if generation_file.exists() else {}
    end_ids = _ids(generation.get("eos_token_id"))
    for part in config, config.get_text_config():
        end_ids += _ids(getattr(part, "eos_token_id", None))

    text, sampled_ids = None, spec.vocab_size
    if not settings.skip_tokenizer_init:
        text, encoder = read_tokenizer(files, settings, media)
        sampled_ids = min(encoder.size, spec.vocab_size)
        end_ids += _ids(encoder.end_id)
        if text.turn_end and (turn_end := encoder.id_of(text.turn_end)) is not None:
            text, end_ids = replace(text, turn_end=""), [*end_ids, turn_end]
    info = ModelInfo(
        folder=str(folder),
        spec=spec,
        model_type=values.get("model_type", config.model_type),
        architectures=config.architectures,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        context_length=context,
        sampled_ids=sampled_ids,
        end_ids=frozenset(token for token in end_ids if 0 <= token < spec.vocab_size),
        sampling_defaults=_sampling_defaults(generation, settings),
        pooling=pooling,
        config=json.loads(config.to_json_string(use_diff=False)),
        media=media,
    )
    if settings.load_format != "dummy":
        files.fetch_weights()
        if media and tower:
            info = replace(info, media=find_tower(media, folder, tower))
    return info, text


def without_unreached_window(spec: DecoderSpec, context: int) -> DecoderSpec:
    """The spec with no sliding window, if no request of `context` tokens reaches past it."""
    if spec.window >= context and not spec.window_rope:
        return replace(spec, window=0, windowed=frozenset())
    return spec


def _override(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The changes reach a nested text config too."""
    merged = values | {key: value for key, value in changes.items() if key not in _ROPE_KEYS}
    if isinstance(text := values.get("text_config"), dict):
        plain = {key: value for key, value in changes.items() if key != "text_config"}
        return merged | {"text_config": _override(text, plain | changes.get("text_config", {}))}
    if not changes.keys() & _ROPE_KEYS:
        return merged
    by_layer = values.get("rope_parameters")
    if isinstance(by_layer, dict) and "full_attention" in by_layer:
        rope = _changed_rope({"rope_parameters": by_layer["full_attention"]}, changes)
        return merged | {"rope_parameters": by_layer | {"full_attention": rope}}
    rope = _changed_rope(values, changes)
    kept = {key: value for key, value in merged.items() if key not in _ROPE_KEYS}
    theta = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    return kept | theta | {"rope_scaling": rope}


def _changed_rope(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """RoPE has an old and a new spelling, and a change to its scaling must keep its base."""
    scaling: dict[str, Any] = {}
    lasting: dict[str, Any] = {}
    for source in values, changes:
        if source.keys() & {"rope_scaling", "rope_parameters"}:
            scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
            if not isinstance(scaling, dict):
                raise StartError("rope_scaling must be a JSON object: check the model's config")
        for given in scaling, source:
            lasting |= {
                k: given[k] for k in ("rope_theta", "partial_rotary_factor") if given.get(k)
            }
        scaling = scaling | lasting
    return {"rope_type": scaling.get("type", "default")} | scaling


def read_values(folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    return _override(read_json(folder / "config.json", "the model's"), changes)


def read_config(values: dict[str, Any], family: Family) -> Any:
    """The values of a config.json, as `transformers` reads them."""
    return AutoConfig.for_model(**family.adapt(values) | {"model_type": family.model_type})


def describe(folder: Path, values: dict[str, Any], family: Family) -> tuple[Any, DecoderSpec]:
    """The config as `transformers` reads it, and as we do."""
    try:
        config = read_config(values, family)
        return config, family.describe(config)
    except StartError:
        raise
    except Exception as error:  # Configs validate themselves with errors of many kinds.
        reason = " ".join(str(error).split())[:200]
        raise StartError(f"{folder / 'config.json'} is not a valid config: {reason}") from None


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else [*value]


def _sampling_defaults(generation: dict[str, Any], settings: Settings) -> dict[str, Any]:
    known = SamplingDefaults.model_fields.keys()
    if unknown := sorted(settings.preferred_sampling_params.keys() - known):
        raise StartError(
            f"--preferred-sampling-params cannot set {unknown[0]}: it takes {', '.join(known)}"
        )
    defaults = {}
    if settings.sampling_defaults == "model":
        defaults = {name: generation[name] for name in known if name in generation}
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0.0
    try:
        return SamplingDefaults(**defaults | settings.preferred_sampling_params).model_dump()
    except ValidationError as error:
        fault = error.errors()[0]
        raise StartError(
            f"the default {fault['loc'][0]} is {fault['input']!r} ({fault['msg']}): "
            "set it with --preferred-sampling-params"
        ) from None
